//! How graphs, subgraphs and functions become programs, and how those that cannot are refused.

mod models;

use models::*;
use oarlock_import::{Error, ErrorKind, Options, load_bytes};
use oarlock_ir::{Attribute, Op, Program};

fn import(model: Message) -> Result<Program, Error> {
    load_bytes(&model.0, &Options::default())
}

fn with_x(nodes: impl IntoIterator<Item = Message>) -> Message {
    graph(nodes, "y").input("x", FLOAT, &[2, 3])
}

/// The root region's operations, constants aside.
fn operations(program: &Program) -> Vec<&'static str> {
    let all = program.region(program.root()).instructions().iter().map(|&id| program.instruction(id).op().name());
    all.filter(|&name| name != "constant").collect()
}

fn constants(program: &Program) -> Vec<f32> {
    let scalar = |op: &Op| if let Op::Constant(constant) = op { constant.to_vec::<f32>().ok() } else { None };
    program.instructions().filter_map(|instruction| scalar(instruction.op())).flatten().collect()
}

#[track_caller]
fn refused(model: Message, words: &str) {
    let message = import(model).unwrap_err().to_string();
    assert!(message.contains(words), "{message}");
}

fn branch(then: Message, otherwise: Message) -> Message {
    node("If", "flag", "y").subgraph("then_branch", then).subgraph("else_branch", otherwise)
}

#[test]
fn unsorted_nodes_run_after_what_they_read_or_capture() {
    let choice = branch(graph([node("Neg", "b", "t")], "t"), graph([], "a"));
    let nodes = [choice, node("Sin", "a", "b"), node("Cos", "x", "a")];
    let program = import(with_x(nodes).input("flag", BOOL, &[]).model(18)).unwrap();
    assert_eq!(operations(&program), ["cos", "sin", "if"]);
}

#[test]
fn an_attribute_that_the_lowering_does_not_read_is_refused() {
    // Only the first of two attributes with one name can be read.
    let twice = node("Softmax", "x", "y").int("axis", 0).int("axis", 1);
    refused(with_x([twice]).model(18), r#"the attribute "axis" on this form of Softmax"#);
    import(with_x([node("Dropout", "x", "y").int("seed", 7)]).model(18)).unwrap();
}

#[test]
fn a_node_gets_a_branch_only_for_each_rank_that_it_can_take() {
    let attention = graph([node("Attention", "x x x", "y")], "y").unranked_input("x", FLOAT);
    assert!(!operations(&import(attention.model(23)).unwrap()).contains(&"if"));
    let merged = node("Attention", "x x x", "y").int("q_num_heads", 2).int("kv_num_heads", 2);
    let program = import(graph([merged], "y").unranked_input("x", FLOAT).model(23)).unwrap();
    assert_eq!(program.instructions().filter(|instruction| *instruction.op() == Op::If).count(), 1);
}

#[test]
fn a_long_chain_in_reverse_order_needs_no_recursion() {
    let nodes = (0..50_000).map(|at| node("Neg", &format!("v{}", at + 1), &format!("v{at}")));
    let program = import(graph(nodes, "v0").input("v50000", FLOAT, &[1]).model(18)).unwrap();
    assert_eq!(program.instructions().len(), 50_000);
}

#[test]
fn broken_graphs_are_refused_in_their_own_names() {
    let cycle = [node("Add", "x y", "a").named("first"), node("Neg", "a", "y").named("second")];
    refused(with_x(cycle).model(18), r#"cycle, through the nodes ["first", "second"]"#);
    refused(with_x([node("Neg", "ghost", "y")]).model(18), r#""ghost" is read"#);
    refused(with_x([node("Neg", "x", "y"), node("Abs", "x", "y")]).model(18), "computed twice");
    refused(with_x([node("Add", "x", "y")]).model(18), "position 1 is missing");
    refused(with_x([node("Concat", "x", "y")]).model(18), r#""axis" is missing"#);
    let scalar = graph([node("Trilu", "x", "y")], "y").input("x", FLOAT, &[]);
    refused(scalar.model(18), "out of range for rank 0");
    refused(with_x([node("Softmax", "x", "y").float("axis", 1.0)]).model(18), "Float, not Int");
    refused(with_x([node("MatMul", "x x", "y").named("dense")]).model(18), r#""dense" (MatMul)"#);
}

#[test]
fn what_another_opset_would_accept_is_not_ignored() {
    let axes = || ints("axes", &[1], &[0]);
    refused(with_x([node("ReduceSum", "x axes", "y")]).initializer(axes()).model(11), "an input at position 1");
    refused(with_x([node("ReduceSum", "x", "y").ints("axes", &[0])]).model(13), r#""axes" of ReduceSum in opset 13"#);
    refused(with_x([node("Neg", "x", "y extra")]).model(13), "an output at position 1");
    refused(with_x([node("Erf", "x", "y")]).model(8), "Erf of opset 8");
    refused(with_x([node("Add", "x x", "y")]).model(1000), "opset 1000");
}

#[test]
fn one_error_lists_all_that_is_lacking_once() {
    let inner = graph([node("org.example.Scull", "x", "a"), node("Cast", "a", "t").int("to", 15)], "t");
    let nodes = [
        node("org.example.Feather", "x", "a"),
        node("org.example.Feather", "a", "b"),
        node("Pad", "b b", "c").text("mode", "spiral"),
        node("Relu", "c", "d").int("slope", 1),
        node("local.F", "d", "e"),
        branch(inner, graph([], "e")),
    ];
    let model =
        with_x(nodes).input("waves", COMPLEX64, &[1]).model(18).function(function("F", 18, [node("Row", "x", "y")]));
    let failure = import(model).unwrap_err();
    let ErrorKind::Unsupported(lacks) = failure.kind() else { panic!("{failure}") };
    let mut lacks = lacks.clone();
    lacks.sort();
    let expected = [
        "Pad with mode = spiral",
        "attribute \"slope\" of Relu in opset 18",
        "element type complex128",
        "element type complex64",
        "operator Row",
        "operator org.example.Feather",
        "operator org.example.Scull",
    ];
    assert_eq!(lacks, expected);
}

#[test]
fn an_input_keeps_only_its_positive_sizes() {
    let program = import(graph([], "x x").input("x", FLOAT, &[-1, 0, 3]).model(18)).unwrap();
    assert_eq!(program.outputs().len(), 1);
    assert_eq!(program.ty(program.outputs()[0].value).to_string(), "f32[?, ?, 3]");
}

#[test]
fn an_initializer_is_a_default_from_ir_version_4_on() {
    let model =
        with_x([node("Add", "x w", "y")]).input("w", FLOAT, &[1]).initializer(floats("w", &[1], &[5.0])).model(9);
    let defaults =
        |model| import(model).unwrap().inputs().iter().map(|input| input.default.is_some()).collect::<Vec<_>>();
    assert_eq!(defaults(model.clone()), [false, true]);
    assert_eq!(defaults(model.number(1, 3)), [false]);
}

#[test]
fn a_function_takes_attributes_from_its_call_or_its_defaults() {
    let leaky = function("Leaky", 16, [node("LeakyRelu", "x", "y").reference("alpha", "slope")]);
    let outer = function("Outer", 16, [node("local.Leaky", "x", "y").reference("slope", "rate")]).field(6, "rate");
    let nodes = [node("local.Outer", "x", "a").named("call").float("rate", 0.5), node("local.Outer", "a", "y")];
    let model = with_x(nodes).model(18).function(leaky.field(11, float_attribute("slope", 0.25))).function(outer);
    let program = import(model).unwrap();
    assert_eq!(constants(&program), [0.5, 0.25]);
    assert_eq!(program.instructions().next().unwrap().sources()[0].name(), "call/y/y");
}

#[test]
fn a_function_is_read_in_its_own_opset() {
    let old = function("Old", 11, [node("Softmax", "x", "y").int("axis", 0)]);
    let program = import(with_x([node("local.Old", "x", "y")]).model(18).function(old)).unwrap();
    assert_eq!(operations(&program), ["flatten", "softmax", "shape", "reshape"]);
}

#[test]
fn functions_cannot_recurse_or_nest_without_limit() {
    let calling = |name: &str, callee: &str| function(name, 18, [node(&format!("local.{callee}"), "x", "y")]);
    let model = || with_x([node("local.F0", "x", "y")]).model(18);
    refused(model().function(calling("F0", "F1")).function(calling("F1", "F0")), "recursive");
    let deep = (0..100).fold(model(), |model, at| model.function(calling(&format!("F{at}"), &format!("F{}", at + 1))));
    refused(deep.function(function("F100", 18, [node("Neg", "x", "y")])), "limit of 64");
}

#[test]
fn what_calls_copy_counts_against_the_limit_on_memory() {
    let long = "n".repeat(1 << 20);
    let refusal = "unpack to over the limit of 1 GiB";
    let many = |node: &dyn Fn(&str) -> Message| (0..2000).map(|at| node(&at.to_string())).collect::<Vec<_>>();
    let call = |output: &str| node("local.F", "x", output);
    let large = function("F", 18, [node("Neg", "x", "y")]).field(6, &long);
    refused(with_x(many(&call)).model(18).function(large), refusal);

    let inner = function("F", 18, [node("Neg", "x", "y")]).field(6, "given");
    let outer = function("G", 18, many(&|output| call(output).reference("given", "text"))).field(6, "text");
    let model = with_x([node("local.G", "x", "y").text("text", &long)]).model(18);
    refused(model.function(inner).function(outer), refusal);
}

#[test]
fn a_node_has_a_limit_on_its_attributes() {
    let crowded = (0..1025).fold(node("Softmax", "x", "y"), |node, _| node.int("axis", 0));
    refused(with_x([crowded]).model(18), "1025 attributes, over the limit of 1024");
}

#[test]
fn a_registered_operator_becomes_a_custom_call() {
    let options = Options::default().custom_operator("org.example.Feather", |call, operands| {
        call.attributes.contains_key("angle").then(|| operands.to_vec()).ok_or("it needs an angle".into())
    });
    let import = |node| load_bytes(&with_x([node]).model(18).0, &options);
    let program = import(node("org.example.Feather", "x", "y").int("angle", 90)).unwrap();
    let Op::Custom(call) = program.instructions().next().unwrap().op() else { panic!("not a custom call") };
    assert_eq!((call.name.as_str(), &call.attributes["angle"]), ("org.example.Feather", &Attribute::Int(90)));
    assert_eq!(call.results[0].to_string(), "f32[2, 3]");
    assert!(import(node("org.example.Feather", "x", "y")).unwrap_err().to_string().contains("it needs an angle"));
}

#[test]
fn operators_take_the_forms_that_fusion_looks_for() {
    let forms = [
        (node("Relu", "x", "y"), &["max"][..]),
        (node("Clip", "x s s", "y"), &["max", "min"]),
        (node("HardSigmoid", "x", "y"), &["mul", "add", "max", "min"]),
        (node("Gemm", "x x s", "y").int("transB", 1), &["transpose", "matmul", "add"]),
        (node("LayerNormalization", "x s s", "y"), &["normalize", "mul", "add"]),
        (node("Cast", "x", "y").int("to", FLOAT), &[]),
    ];
    for (node, expected) in forms {
        let program = import(with_x([node]).initializer(floats("s", &[], &[1.0])).model(18)).unwrap();
        assert_eq!(operations(&program), expected);
    }
}

#[test]
fn random_nodes_never_share_a_stream() {
    let noise = |output| node("RandomNormalLike", "x", output).float("seed", 1.0);
    let program = import(with_x([noise("a"), noise("y")]).model(18)).unwrap();
    let stream = |op: &Op| if let Op::Random { stream, .. } = op { Some(*stream) } else { None };
    let streams: Vec<_> = program.instructions().filter_map(|instruction| stream(instruction.op())).collect();
    assert_ne!(streams[0], streams[1]);
}

#[test]
fn a_sequence_of_known_length_costs_nothing_until_it_is_an_output() {
    let nodes = || [node("Neg", "x", "a"), node("SequenceConstruct", "a x", "s"), node("SequenceErase", "s", "t")];
    let joined = nodes().into_iter().chain([node("ConcatFromSequence", "t", "y").int("axis", 0)]);
    let live = oarlock_ir::passes::remove_dead_code(&import(with_x(joined).model(18)).unwrap()).unwrap();
    assert_eq!(operations(&live), ["neg", "concat"]);
    let program = import(with_x(nodes().into_iter().chain([node("Optional", "t", "y")])).model(18)).unwrap();
    assert_eq!(Vec::from_iter(program.outputs().iter().map(|output| &*output.name)), ["y", "y.shapes", "y.present"]);
    refused(
        with_x(nodes().into_iter().chain([node("Neg", "t", "y")])).model(18),
        "a sequence where a tensor is needed",
    );
    refused(with_x([node("SequenceLength", "x", "y")]).model(18), "a tensor where a sequence is needed");
}
