//! Task graphs: who may run when, by the credits on their edges.

use std::ops::Range;

use indexmap::{IndexMap, IndexSet};

use crate::Error;

/// A task of one [`TaskGraph`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TaskId(pub(super) usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Role {
    Source,
    Compute,
    Sink,
}

/// A node of a [`TaskGraph`]. It goes through the steps of a run in order.
#[derive(Clone, Debug)]
#[must_use]
pub struct Task {
    name: String,
    role: Role,
    period: usize,
    thread: Option<usize>,
}

impl Task {
    fn new(name: impl Into<String>, role: Role) -> Self {
        Self { name: name.into(), role, period: 1, thread: None }
    }

    /// A task with outgoing edges only.
    pub fn source(name: impl Into<String>) -> Self {
        Self::new(name, Role::Source)
    }

    /// A task with incoming and outgoing edges.
    pub fn compute(name: impl Into<String>) -> Self {
        Self::new(name, Role::Compute)
    }

    /// A task with incoming edges only.
    pub fn sink(name: impl Into<String>) -> Self {
        Self::new(name, Role::Sink)
    }

    /// Runs it once for every `steps` steps, and once for any that are left at the end. It takes and gives that many
    /// at a time, so each of its edges needs at least as many credits.
    pub fn every(self, steps: usize) -> Self {
        Self { period: steps, ..self }
    }

    /// Shares a thread with the other tasks that name this number. By default a task has a thread of its own.
    ///
    /// A thread's next task is the first that was added among those that the edges *within* the thread allow. It then
    /// waits for that task's other edges, so a thread's order never depends on timing.
    pub fn thread(self, thread: usize) -> Self {
        Self { thread: Some(thread), ..self }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Edge {
    pub from: usize,
    pub to: usize,
    credits: usize,
}

/// Tasks, and the bounded edges between them.
///
/// A task runs a step once every task before it has ended that step, and every edge after it has a free credit. The
/// credit comes back when the task at the far end has ended the step. So a slow task holds back all the others.
///
/// ```
/// use std::sync::Mutex;
/// use oarlock_executor::pipeline::{Task, TaskGraph};
///
/// let mut graph = TaskGraph::new();
/// let read = graph.add(Task::source("read"));
/// let save = graph.add(Task::sink("save").every(2));
/// graph.connect(read, save, 4);
///
/// let saved = Mutex::new(Vec::new());
/// graph.start()?.run(5, |turn| {
///     if turn.task == save {
///         saved.lock().unwrap().push(turn.steps.clone());
///     }
///     Ok(())
/// })?;
/// assert_eq!(saved.into_inner().unwrap(), [0..2, 2..4, 4..5]);
/// # Ok::<(), oarlock_executor::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct TaskGraph {
    tasks: Vec<Task>,
    edges: Vec<Edge>,
}

impl TaskGraph {
    /// A graph with no tasks.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a task.
    pub fn add(&mut self, task: Task) -> TaskId {
        self.tasks.push(task);
        TaskId(self.tasks.len() - 1)
    }

    /// Adds an edge whose buffer holds `credits` steps: `from` may be that far ahead of `to`.
    pub fn connect(&mut self, from: TaskId, to: TaskId, credits: usize) {
        self.edges.push(Edge { from: from.0, to: to.0, credits });
    }

    /// Whether the graph is well formed, and a run of this many steps would end. A deadlock is an error that says who
    /// would wait for whom.
    pub fn check(&self, steps: usize) -> Result<(), Error> {
        Wiring::new(self)?.check(steps)
    }
}

/// How far a run has come.
pub(super) struct Progress {
    /// The steps that each task has ended.
    pub ended: Vec<usize>,
    /// The steps of the whole run.
    pub steps: usize,
}

/// What a thread does next.
pub(super) enum Next {
    Run {
        task: usize,
        steps: Range<usize>,
    },
    /// This task is held back by this edge.
    Wait {
        task: usize,
        edge: Edge,
    },
    /// All its tasks have ended.
    Leave,
}

/// Which thread a task has asked for.
#[derive(PartialEq, Eq, Hash)]
enum ThreadKey {
    Shared(usize),
    OwnedBy(usize),
}

/// A well-formed graph, by task and by thread.
#[derive(Debug)]
pub(super) struct Wiring {
    tasks: Vec<Task>,
    /// Each task's edges, in either direction.
    edges: Vec<Vec<Edge>>,
    thread_of: Vec<usize>,
    /// Each thread's tasks. The first task is on the first thread.
    pub threads: Vec<Vec<usize>>,
}

impl Wiring {
    pub fn new(graph: &TaskGraph) -> Result<Self, Error> {
        let tasks = graph.tasks.clone();
        let mut edges = vec![Vec::new(); graph.tasks.len()];
        if tasks.is_empty() {
            return Err(Error::input("the task graph has no tasks"));
        }
        for &edge in &graph.edges {
            if edge.from.max(edge.to) >= tasks.len() {
                return Err(Error::input("an edge names a task of another graph"));
            }
            edges[edge.from].push(edge);
            edges[edge.to].push(edge);
        }
        let mut threads = IndexMap::<ThreadKey, Vec<usize>>::new();
        let mut thread_of = Vec::new();
        for (index, Task { name, role, period, thread }) in tasks.iter().enumerate() {
            let takes = edges[index].iter().any(|edge| edge.to == index);
            let gives = edges[index].iter().any(|edge| edge.from == index);
            let needs = match role {
                Role::Source if takes || !gives => Some("is a source, so it needs edges out and none in"),
                Role::Compute if !takes || !gives => Some("computes, so it needs edges in and out"),
                Role::Sink if !takes || gives => Some("is a sink, so it needs edges in and none out"),
                _ if *period == 0 => Some("cannot run once every 0 steps"),
                _ => None,
            };
            if let Some(needs) = needs {
                return Err(Error::input(format!("task {name:?} {needs}")));
            }
            let entry = threads.entry(match *thread {
                Some(number) => ThreadKey::Shared(number),
                None => ThreadKey::OwnedBy(index),
            });
            thread_of.push(entry.index());
            entry.or_default().push(index);
        }
        Ok(Self { tasks, edges, thread_of, threads: threads.into_values().collect() })
    }

    pub fn name(&self, task: usize) -> &str {
        &self.tasks[task].name
    }

    pub fn progress(&self, steps: usize) -> Progress {
        Progress { ended: vec![0; self.tasks.len()], steps }
    }

    /// The threads that a task's progress may set free.
    pub fn neighbours(&self, task: usize) -> impl Iterator<Item = usize> {
        self.edges[task].iter().map(move |edge| self.thread_of[if edge.from == task { edge.to } else { edge.from }])
    }

    /// A thread's next task is the first that no edge within the thread holds back. It waits for that one even if a later
    /// task could run, which is what keeps its order apart from timing.
    pub fn next(&self, thread: usize, Progress { ended, steps }: &Progress) -> Next {
        let mut first_held_back = None;
        for &task in self.threads[thread].iter().filter(|&&task| ended[task] < *steps) {
            let end = ended[task].saturating_add(self.tasks[task].period).min(*steps);
            let holds_back = |edge: &Edge| {
                if edge.to == task { ended[edge.from] < end } else { end - ended[edge.to] > edge.credits }
            };
            let mut closed = self.edges[task].iter().copied().filter(holds_back);
            if let Some(edge) = closed.clone().find(|edge| self.thread_of[edge.from] == self.thread_of[edge.to]) {
                first_held_back.get_or_insert(Next::Wait { task, edge });
                continue;
            }
            return match closed.next() {
                Some(edge) => Next::Wait { task, edge },
                None => Next::Run { task, steps: ended[task]..end },
            };
        }
        first_held_back.unwrap_or(Next::Leave)
    }

    /// Fails if a run of this many steps would deadlock. No turn ever holds another back, and each thread's order is
    /// fixed, so one rehearsal stands for every timing.
    pub fn check(&self, steps: usize) -> Result<(), Error> {
        const MOST_WAITS_SHOWN: usize = 8;
        let mut progress = self.progress(steps);
        let mut woken: IndexSet<usize> = (0..self.threads.len()).collect();
        while let Some(thread) = woken.pop() {
            while let Next::Run { task, steps } = self.next(thread, &progress) {
                progress.ended[task] = steps.end;
                woken.extend(self.neighbours(task));
            }
        }
        let waits = (0..self.threads.len()).filter_map(|thread| self.describe_wait(thread, &progress));
        let waits: Vec<String> = waits.take(MOST_WAITS_SHOWN).collect();
        if waits.is_empty() {
            return Ok(());
        }
        Err(waits.iter().fold(Error::input("the task graph would deadlock"), Error::with_line))
    }

    fn describe_wait(&self, thread: usize, progress: &Progress) -> Option<String> {
        let Next::Wait { task, edge } = self.next(thread, progress) else { return None };
        let name = self.name(task);
        let step = progress.ended[task];
        Some(if edge.to == task {
            format!("at step {step}, {name:?} waits for {:?}", self.name(edge.from))
        } else {
            format!("at step {step}, {name:?} needs more than its {} credits to {:?}", edge.credits, self.name(edge.to))
        })
    }
}
