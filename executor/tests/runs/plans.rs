//! What the plan makes of views, reuse, order, lanes and weights.

use oarlock_executor::ir::{Builder, Constant, Op};
use oarlock_executor::{DType, Executor, Mode, Options, Report, Tensor, Type};

use crate::{compile, ramp, y};

fn plan(text: &str, options: Options, x: &Tensor) -> Report {
    compile(text, options.optimize(false)).inspect([("x", x.view())]).unwrap()
}

#[test]
fn views_cost_no_step_and_a_chain_reuses_one_buffer() {
    let text =
        "input %x: f32[4, 64]\n%a, %b = split %x axis=1 parts=2\n%c = add %a, %b\n%d = exp %c\n%e = flatten %d axis=0
                %f = neg %e\n%y = reduce %f reduction=sum\noutput %y";
    let report = plan(text, Options::default(), &ramp(&[4, 64]));
    assert_eq!(report.steps.iter().map(|step| step.operation).collect::<Vec<_>>(), ["add", "exp", "neg", "reduce"]);
    assert_eq!((report.arena_bytes, report.lower_bound_bytes), (512, 512));
}

#[test]
fn large_elementwise_nodes_share_a_kernel_in_any_type() {
    // `%wide` has two readers, and `%bound` would be repeated for each half of the result.
    let text = "input %x: f32[?]\n%half = constant f64[] 0.5\n%signs = constant f64[2, 1] [1.0, -1.0]
                %wide = cast %x to=f64\n%is_small = less %wide, %half\n%doubled = add %wide, %wide
                %bound = select %is_small, %doubled, %half\n%both = mul %bound, %signs\n%y = cast %both to=f32\noutput %y";
    let blended = compile(text, Options::default().threads(2));
    let apart = compile(text, Options::default().optimize(false));
    let large = ramp(&[50_001]);
    let operations = |executor: &Executor, x: &Tensor| {
        Vec::from_iter(executor.inspect([("x", x.view())]).unwrap().steps.iter().map(|step| step.operation))
    };
    assert_eq!(operations(&blended, &large), ["cast", "select", "cast"]);
    assert_eq!(operations(&blended, &ramp(&[100])), operations(&apart, &large));
    let [got, wanted] = [blended, apart].map(|executor| y(&executor.run([("x", large.view())]).unwrap()));
    assert!(got == wanted);
}

#[test]
fn rows_of_halves_are_normalized_between_their_casts() {
    let text = "input %x: f32[?, ?]\ninput %half: f16[?, ?]\n%wide = cast %half to=f32\n%normal = normalize %wide axis=-1 epsilon=0.001
                %scaled = mul %normal, %x\n%z = cast %scaled to=f16\n%y = softmax %z axis=1\n%back = cast %y to=f64\noutput %back";
    let narrow = compile("input %x: f32[?, ?]\n%y = cast %x to=f16\noutput %y", Options::default());
    let executor = compile(text, Options::default().threads(3));
    for columns in [7, 300, 5000] {
        // Only the tall one is large enough to blend. Its rows repeat those of the other.
        let [short, tall] = [7, 7 * (1 + 10_000 / columns)].map(|rows| {
            let x = ramp(&[rows, columns]);
            let half = narrow.run([("x", x.view())]).unwrap();
            let inputs = [("x", x.view()), ("half", half["y"].view())];
            let steps = executor.inspect(inputs.clone()).unwrap().steps.len();
            (steps, executor.run(inputs).unwrap()["back"].as_slice::<f64>().unwrap().to_vec())
        });
        assert!(tall.0 < short.0 || columns == 5000, "{columns} columns take {} steps", tall.0);
        assert!(tall.1.chunks(7 * columns).all(|rows| rows == short.1), "{columns} columns");
    }
}

#[test]
fn a_step_names_its_bytes_and_the_instructions_that_it_waits_for() {
    let text = "input %x: f32[4000]\n%a = exp %x\n%b = tanh %x\n%y = matmul %a, %b\noutput %y";
    let report = plan(text, Options::default().threads(2).mode(Mode::Parallel), &ramp(&[4000]));
    let [first, second, join] = &report.steps[..] else { panic!("{report:?}") };
    let (own, other) = if first.lane == join.lane { (first, second) } else { (second, first) };
    assert_eq!((&join.waits, join.awaited.first().copied()), (&vec![other.lane], other.instruction));
    assert_eq!([own, other].map(|step| (step.reads.len(), step.writes[0].len())), [(0, 16000); 2]);
    assert!(join.writes.is_empty() && [own, other].iter().all(|step| join.reads.contains(&step.writes[0])));
}

#[test]
fn producers_write_straight_into_a_concatenation() {
    let text = "input %x: f32[64]\n%a = exp %x\n%b = neg %x\n%y = concat %a, %b axis=0\noutput %y";
    let report = plan(text, Options::default(), &ramp(&[64]));
    assert_eq!((report.arena_bytes, report.steps.len()), (0, 2));
}

#[test]
fn a_step_waits_only_for_the_parts_of_a_concatenation_that_it_uses() {
    let text = "input %x: f32[4000]\n%a = exp %x\n%b = tanh %x\n%all = concat %a, %x, %b axis=0
                %first, %second, %third = split %all axis=0 parts=3
                %y = sqrt %first\n%z = neg %second\n%w = abs %third\noutput %y\noutput %z\noutput %w";
    let report = plan(text, Options::default().threads(3).mode(Mode::Parallel), &ramp(&[4000]));
    assert_eq!((report.lanes, report.steps.len()), (3, 6));
    assert!(report.steps.iter().all(|step| step.waits.is_empty()), "{report:?}");
}

#[test]
fn readers_of_a_concatenation_of_many_parts_wait_for_one_step() {
    let parts: Vec<String> = (0..40).map(|part| format!("%p{part}")).collect();
    let producers: String = parts.iter().map(|part| format!("{part} = neg %x\n")).collect();
    let text =
        format!("input %x: f32[8]\n{producers}%all = concat {} axis=0\n%y = abs %all\noutput %y", parts.join(", "));
    let x = ramp(&[8]);
    let options = Options::default().optimize(false).threads(3).mode(Mode::Parallel);
    let report = plan(&text, options.clone(), &x);
    assert!(report.steps.iter().any(|step| step.operation == "concat" && step.bytes == 0), "{report:?}");
    let wanted: Vec<f32> = x.as_slice::<f32>().unwrap().iter().map(|element| element.abs()).collect();
    assert_eq!(y(&compile(&text, options).run([("x", x.view())]).unwrap()), wanted.repeat(40));
}

#[test]
fn steps_are_reordered_only_where_that_saves_memory() {
    let text = "input %x: f32[256]\n%a = exp %x\n%b = neg %x\n%c = reduce %a reduction=sum\n%d = reduce %b reduction=sum\n%y = add %c, %d\noutput %y";
    let order = |text: &str| {
        plan(text, Options::default().threads(1), &ramp(&[256]))
            .steps
            .iter()
            .map(|step| step.operation)
            .collect::<Vec<_>>()
    };
    assert_eq!(order(text)[1], "reduce");
    assert_eq!(
        order("input %x: f32[256]\n%a = exp %x\n%b = neg %x\n%y = add %a, %b\noutput %y"),
        ["exp", "neg", "add"]
    );
}

#[test]
fn auto_takes_lanes_for_many_small_branches_and_not_for_few_steps() {
    let branches = |depth: usize| {
        let arm = |name: char| {
            (0..depth).map(move |step| {
                format!(
                    "%{name}{} = tanh %{}\n",
                    step + 1,
                    if step == 0 { "x".into() } else { format!("{name}{step}") }
                )
            })
        };
        format!(
            "input %x: f32[?]\n{}%y = add %a{depth}, %b{depth}\noutput %y",
            arm('a').chain(arm('b')).collect::<String>()
        )
    };
    let lanes = |mode, depth| plan(&branches(depth), Options::default().threads(2).mode(mode), &ramp(&[4000])).lanes;
    assert_eq!(
        [lanes(Mode::Auto, 200), lanes(Mode::Auto, 5), lanes(Mode::Parallel, 5), lanes(Mode::Trace, 200)],
        [2, 1, 2, 1]
    );
}

#[test]
fn a_table_that_a_gather_and_a_matmul_share_is_stored_once() {
    let table = ramp(&[320, 8]);
    let mut builder = Builder::new();
    let ids = builder.input("ids", Type::fixed(DType::I64, &[1]));
    let weights = builder.constant(Constant::from_bytes(DType::F32, table.shape(), table.bytes()).unwrap());
    let rows = builder.apply(Op::Gather { axis: 0 }, &[weights, ids]).unwrap();
    let columns = builder.apply(Op::Transpose { permutation: None }, &[weights]).unwrap();
    let scores = builder.apply(Op::MatMul { epilogue: None }, &[rows, columns]).unwrap();
    builder.output("y", scores);
    let executor = Executor::new(builder.finish().unwrap(), Options::default()).unwrap();
    assert_eq!(executor.statistics().weight_bytes, table.bytes().len());

    let run = |id: i64| executor.run([("ids", Tensor::new(&[1], &[id]).unwrap().view())]);
    let rows = table.as_slice::<f32>().unwrap().as_chunks::<8>().0;
    let wanted: Vec<f32> = rows.iter().map(|row| row.iter().zip(rows[319]).map(|(a, b)| a * b).sum()).collect();
    assert_eq!(y(&run(-1).unwrap()), wanted);
    assert!(run(320).unwrap_err().to_string().contains("index 320 is out of range for axis 0, which has 320 elements"));
}

#[test]
fn a_table_that_is_the_transpose_of_a_matmul_s_weights_is_stored_once() {
    let matrix = ramp(&[8, 320]);
    let mut builder = Builder::new();
    let ids = builder.input("ids", Type::fixed(DType::I64, &[1]));
    let weights = builder.constant(Constant::from_bytes(DType::F32, matrix.shape(), matrix.bytes()).unwrap());
    let table = builder.apply(Op::Transpose { permutation: None }, &[weights]).unwrap();
    let rows = builder.apply(Op::Gather { axis: 0 }, &[table, ids]).unwrap();
    let scores = builder.apply(Op::MatMul { epilogue: None }, &[rows, weights]).unwrap();
    builder.output("y", rows);
    builder.output("scores", scores);
    let executor = Executor::new(builder.finish().unwrap(), Options::default()).unwrap();
    assert_eq!(executor.statistics().weight_bytes, matrix.bytes().len());
    let outputs = executor.run([("ids", Tensor::new(&[1], &[7_i64]).unwrap().view())]).unwrap();
    assert_eq!(y(&outputs), Vec::from_iter(matrix.as_slice::<f32>().unwrap()[7..].iter().copied().step_by(320)));
}

#[test]
fn layers_that_only_look_alike_do_not_share_a_kernel() {
    let text = "
        input %x: f32[?]
        input %z: f32[?]
        %a = formula %x (mul($0, 0.0))
        %b = formula %x (mul($0, -0.0))
        %c = formula %z (mul($0, -0.0))
        %y = concat %a, %b, %c axis=0
        output %y
    ";
    let x = crate::floats(&[1.0]);
    let z = crate::floats(&[1.0, -1.0]);
    let outputs = compile(text, Options::default().optimize(false)).run([("x", x.view()), ("z", z.view())]).unwrap();
    assert_eq!(Vec::from_iter(crate::y(&outputs).into_iter().map(f32::is_sign_negative)), [false, true, true, false]);
}

#[test]
fn an_operand_is_not_overwritten_while_another_is_a_view_of_it() {
    let text = "
        input %x: f32[?, 64]
        %zero = constant i64[1] [0]
        %one = constant i64[1] [1]
        %all = neg %x
        %first = slice %all, %zero, %one
        %y = sub %all, %first
        output %y";
    let x = ramp(&[9, 64]);
    let given: &[f32] = x.as_slice().unwrap();
    let wanted: Vec<_> = given.iter().zip(given[..64].iter().cycle()).map(|(own, first)| first - own).collect();
    assert_eq!(y(&compile(text, Options::default().optimize(false)).run([("x", x.view())]).unwrap()), wanted);
}
