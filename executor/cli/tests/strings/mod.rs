//! Worked cases of ONNX's operators on strings.

use oarlock_executor::{Executor, Options, Place, Tensor};

use super::models::*;
use super::only;

/// A shape and its strings.
type Strings<'a> = (&'a [usize], &'a [&'a str]);

const WORDS: Strings = (&[2, 2], &["oar", "", "écluse", "a"]);

fn strings(name: &str, shape: &[i64], all: &[&str]) -> Message {
    all.iter().fold(tensor(name, STRING, shape), |tensor, string| tensor.field(6, string))
}

fn run(graph: Message, (shape, all): Strings, options: Options) -> Result<Tensor, String> {
    let program = oarlock_import::load_bytes(&graph.model(21).0, &Default::default());
    let executor = Executor::new(program.map_err(|cause| cause.to_string())?, options).unwrap();
    let outputs = executor.run([("x", Tensor::from_strings(shape, all).unwrap().view())]);
    Ok(outputs.map_err(|cause| cause.to_string())?["y"].clone())
}

/// Runs a graph from `x` to `y`, with as little and as much declared of `x` as can be, in each way.
#[track_caller]
fn check(graph: Message, x: Strings, expected: Strings) {
    let sizes = Vec::from_iter(x.0.iter().map(|&size| size as i64));
    for graph in [graph.clone().input("x", STRING, &sizes), graph.unranked_input("x", STRING)] {
        for options in [Options::default(), Options::default().optimize(false), Options::default().device(Place::Sim)] {
            let y = run(graph.clone(), x, options).unwrap();
            assert_eq!((y.shape().split_last().unwrap().1, &Vec::from_iter(y.strings().unwrap())[..]), expected);
        }
    }
}

#[track_caller]
fn fails(graph: Message, x: Strings, message: &str) {
    let failure = run(graph.unranked_input("x", STRING), x, Options::default()).unwrap_err();
    assert!(failure.contains(message), "{failure}");
}

/// The graph of a node that gives the numbers `n`, which are then written out.
fn written(node: Message) -> Message {
    graph([node, super::node("Cast", "n", "y").int("to", STRING)], "y")
}

#[test]
fn strings_of_any_lengths_move_whole() {
    let longer = strings("other", &[2, 1], &["much longer", "b"]);
    check(only(node("Transpose", "x", "y")), WORDS, (&[2, 2], &["oar", "écluse", "", "a"]));
    let joined = only(node("Concat", "other x", "y").int("axis", -1)).initializer(longer.clone());
    check(joined, WORDS, (&[2, 3], &["much longer", "oar", "", "b", "écluse", "a"]));
    let padded = only(node("Pad", "x pads", "y")).initializer(ints("pads", &[4], &[0, 1, -1, 0]));
    check(padded, WORDS, (&[1, 3], &["", "oar", ""]));
    let chosen = graph([node("Equal", "x empty", "is_empty"), node("Where", "is_empty other x", "y")], "y");
    let chosen = chosen.initializer(longer).initializer(strings("empty", &[], &[""]));
    check(chosen, WORDS, (&[2, 2], &["oar", "much longer", "écluse", "a"]));
    check(written(node("Size", "x", "n")), WORDS, (&[], &["4"]));
    check(only(node("Unique", "x", "y")), (&[4], &["b", "ab", "b", "a"]), (&[3], &["a", "ab", "b"]));
}

#[test]
fn joining_broadcasts_and_may_repeat_in_a_loop() {
    let join = only(node("StringConcat", "x ends", "y")).initializer(strings("ends", &[2], &["s", "-é"]));
    check(join, WORDS, (&[2, 2], &["oars", "-é", "écluses", "a-é"]));
    let steps = [node("Cast", "trip", "digit").int("to", STRING), node("StringConcat", "text digit", "next")];
    let body = graph(steps, "go next digit").input("trip", INT64, &[]).input("go", BOOL, &[]);
    let repeat = |outputs| {
        let repeat = node("Loop", "three _ x", outputs).subgraph("body", body.clone().input("text", STRING, &[]));
        only(repeat).initializer(ints("three", &[], &[3]))
    };
    check(repeat("y _"), (&[], &["n"]), (&[], &["n012"]));
    check(repeat("_ y"), (&[], &["n"]), (&[3], &["0", "1", "2"]));
}

#[test]
fn splitting_keeps_empty_parts_only_between_delimiters() {
    let split = || node("StringSplit", "x", "y");
    check(only(split().text("delimiter", "::")), (&[2], &["::a:::é", ""]), (&[2, 3], &["", "a", ":é", "", "", ""]));
    check(only(split().int("maxsplit", 1)), (&[2], &[" a \t b  c\n", " "]), (&[2, 2], &["a", "b  c", "", ""]));
    check(written(node("StringSplit", "x", "_ n")), (&[2], &["a b", " "]), (&[2], &["2", "0"]));
    check(only(split()), (&[0], &[]), (&[0, 0], &[]));
}

#[test]
fn normalising_drops_stop_words_and_leaves_at_least_one_string() {
    let normalize = || node("StringNormalizer", "x", "y").texts("stopwords", "the À");
    let upper = only(normalize().text("case_change_action", "UPPER"));
    check(upper, (&[1, 4], &["The", "ɐɐɐ", "à", "straße"]), (&[1, 2], &["ⱯⱯⱯ", "STRAßE"]));
    check(only(normalize().int("is_case_sensitive", 1)), (&[2], &["The", "the"]), (&[1], &["The"]));
    check(only(normalize()), (&[1], &["THE"]), (&[1], &[""]));
}

#[test]
fn numbers_are_read_and_written() {
    let through = |to| written(node("Cast", "x", "n").int("to", to));
    let floats = ["1E8", " 0.3", "-inf", "nan", "100", "-1.5e-5", "0.0001"];
    check(
        through(FLOAT),
        (&[7], &floats),
        (&[7], &["1e+08", "0.30000001", "-INF", "NaN", "100", "-1.5e-05", "9.9999997e-05"]),
    );
    let least = "-9223372036854775808";
    check(through(INT64), (&[3], &[least, "9007199254740993", "+100.5"]), (&[3], &[least, "9007199254740993", "100"]));
    fails(through(FLOAT), WORDS, r#"string 0, "oar", is not a number"#);
}

#[test]
fn patterns_and_runs_of_words_are_found() {
    check(
        written(node("RegexFullMatch", "x", "n").text("pattern", ".{6}|o?")),
        WORDS,
        (&[2, 2], &["0", "1", "1", "0"]),
    );
    let count = node("TfIdfVectorizer", "x", "n").text("mode", "TF").texts("pool_strings", "row oar oar row");
    let count = count.int("min_gram_length", 1).int("max_gram_length", 2).int("max_skip_count", 1);
    let count = written(count.ints("ngram_counts", &[0, 2]).ints("ngram_indexes", &[2, 1, 0]));
    check(count, (&[5], &["oar", "row", "row", "oars", "row"]), (&[3], &["2", "1", "3"]));
}

#[test]
fn strings_never_pass_for_numbers() {
    fails(only(node("Add", "x x", "y")), WORDS, "Add of strings");
    fails(only(node("Gather", "x x", "y")), WORDS, "position 1 cannot be char");
    let summed = only(node("ScatterND", "x at x", "y").text("reduction", "add")).initializer(ints("at", &[1], &[0]));
    fails(summed, WORDS, "a reduction of strings");
    assert!(Tensor::from_strings(&[1], &["a\0"]).unwrap_err().to_string().contains("NUL"));
}
