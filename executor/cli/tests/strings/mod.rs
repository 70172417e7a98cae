//! Worked cases of ONNX's operators on strings.

use oarlock_executor::{DType, Executor, Options, Place, RunOptions, Scope, Tensor, Value};

use super::models::*;
use super::only;

/// A shape and its strings.
type Strings<'a> = (&'a [usize], &'a [&'a str]);

const DOUBLE: i64 = 11;
const WORDS: Strings = (&[2, 2], &["oar", "", "écluse", "a"]);

fn strings(name: &str, shape: &[i64], all: &[&str]) -> Message {
    all.iter().fold(tensor(name, STRING, shape), |tensor, string| tensor.field(6, string))
}

fn run(graph: Message, (shape, all): Strings, options: Options) -> Result<Tensor, String> {
    let executor = Executor::from_bytes(graph.model(21).0, options).map_err(|cause| cause.to_string())?;
    let outputs = executor.run([("x", Tensor::from_strings(shape, all).unwrap().view())]);
    Ok(outputs.map_err(|cause| cause.to_string())?["y"].clone())
}

fn contents(tensor: &Tensor) -> (&[usize], Vec<&str>) {
    (tensor.shape().split_last().unwrap().1, tensor.strings().unwrap().collect())
}

/// Runs a graph from `x` to `y`, with as little and as much declared of `x` as can be, in each way.
#[track_caller]
fn check(graph: Message, x: Strings, expected: Strings) {
    let sizes = Vec::from_iter(x.0.iter().map(|&size| size as i64));
    for graph in [graph.clone().input("x", STRING, &sizes), graph.unranked_input("x", STRING)] {
        for options in [Options::default(), Options::default().optimize(false), Options::default().device(Place::Sim)] {
            let in_rows = run(graph.clone(), x, options.clone()).unwrap();
            assert_eq!(in_rows.dtype(), DType::Char);
            for y in [in_rows, run(graph.clone(), x, options.packed_strings(true)).unwrap()] {
                assert_eq!(contents(&y), (expected.0, expected.1.into()));
            }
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
fn a_loop_stacks_strings_of_any_lengths() {
    let steps = [node("StringConcat", "text text", "next"), node("Identity", "next", "layer")];
    let body =
        graph(steps, "go next layer").input("trip", INT64, &[]).input("go", BOOL, &[]).input("text", STRING, &[]);
    let repeat = only(node("Loop", "three _ x", "_ y").subgraph("body", body)).initializer(ints("three", &[], &[3]));
    check(repeat, (&[], &["oar"]), (&[3], &[&"oar".repeat(2), &"oar".repeat(4), &"oar".repeat(8)]));
}

#[test]
fn sequences_of_strings_are_split_joined_given_and_taken() {
    let columns = || node("SplitToSequence", "x", "columns").int("axis", -1).int("keepdims", 0);
    let stacked = graph([columns(), node("ConcatFromSequence", "columns", "y").int("axis", 0).int("new_axis", 1)], "y");
    check(stacked, WORDS, (&[2, 2], &["oar", "écluse", "", "a"]));
    let joined = [node("SequenceConstruct", "x x", "both"), node("ConcatFromSequence", "both", "y").int("axis", -1)];
    check(graph(joined, "y"), WORDS, (&[2, 4], &["oar", "", "oar", "", "écluse", "a", "écluse", "a"]));

    let appending = graph([node("SequenceInsert", "items x", "y")], "y");
    let appending = appending.declared_input("items", sequence_of(tensor_type(STRING, "n"))).input("x", STRING, &[1]);
    for is_packed in [false, true] {
        let executor =
            Executor::from_bytes(appending.clone().model(21).0, Options::default().packed_strings(is_packed));
        let rows = Tensor::from_strings(&[2], &["oar", "a"]).unwrap();
        let packed = Tensor::from_strings_as(DType::PackedChar, &[1], &["écluse"]).unwrap();
        let inputs = [("items", Value::from(vec![rows, packed.clone()])), ("x", packed.into())];
        let outputs = executor.unwrap().run_values(inputs, RunOptions::default()).unwrap();
        let items = Vec::from_iter(outputs["y"].as_sequence().unwrap().iter().map(contents));
        assert_eq!(items, [(&[2][..], vec!["oar", "a"]), (&[1], vec!["écluse"]), (&[1], vec!["écluse"])]);
    }
}

#[test]
fn one_long_string_does_not_widen_the_others() {
    let long = "Long text ".repeat(2000);
    let mut all = vec!["Short text"; 999];
    all.push(&long);
    let x = Tensor::from_strings_as(DType::PackedChar, &[1000], &all).unwrap();
    let nodes = [
        node("StringNormalizer", "x", "lower").text("case_change_action", "LOWER").texts("stopwords", "the"),
        node("StringConcat", "lower x", "both"),
        node("Equal", "both x", "same"),
        node("Where", "same long both", "chosen"),
        node("Unique", "chosen", "y"),
    ];
    let graph = graph(nodes, "y").input("x", STRING, &[-1]).initializer(strings("long", &[1000], &all));
    // In rows, the input alone would take 20 MB.
    let executor =
        Executor::from_bytes(graph.model(21).0, Options::default().packed_strings(true).memory_limit(1 << 20));
    let outputs = executor.unwrap().run([("x", x.view())]).unwrap();
    assert_eq!(contents(&outputs["y"]).1, [&(long.to_lowercase() + &long), "short textShort text"]);
}

#[test]
fn strings_are_carried_from_one_layout_to_the_other() {
    let nodes =
        [node("Cast", "x", "n").int("to", INT64), node("Add", "n n", "m"), node("Cast", "m", "y").int("to", STRING)];
    let model = graph(nodes, "y").input("x", STRING, &[1]).model(21).0;
    for place in [Place::Cpu, Place::Sim] {
        let options = Options::default().packed_strings(true).carry("y", "x").device(place);
        let executor = Executor::from_bytes(model.clone(), options).unwrap();
        let scope = Scope::new();
        scope.set("x", Tensor::from_strings(&[1], &["3"]).unwrap()).unwrap();
        for expected in ["6", "12"] {
            let outputs = executor.run_with(std::iter::empty::<(&str, _)>(), RunOptions::default().scope(&scope));
            assert_eq!(contents(&outputs.unwrap()["y"]).1, [expected]);
        }
    }
}

#[test]
fn splitting_keeps_empty_parts_only_between_delimiters() {
    let split = || node("StringSplit", "x", "y");
    check(only(split().text("delimiter", "::")), (&[2], &["::a:::é", ""]), (&[2, 3], &["", "a", ":é", "", "", ""]));
    check(only(split().int("maxsplit", 1)), (&[2], &[" a \t b  c\n", " "]), (&[2, 2], &["a", "b  c", "", ""]));
    check(only(split()), (&[], &["é\u{1}a\u{2003}b"]), (&[2], &["é\u{1}a", "b"]));
    check(only(split().text("delimiter", "<separator>")), (&[], &["a<<separator>b"]), (&[2], &["a<", "b"]));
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
    let doubles = ["0", "-0", "12345678", "99999999.5", "0.00012", "1.25e-300", "120.5", "0.99999999999"];
    let texts = ["0", "-0", "12345678", "1e+08", "0.00012", "1.25e-300", "120.5", "1"];
    check(through(DOUBLE), (&[8], &doubles), (&[8], &texts));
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
