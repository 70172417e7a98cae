//! Worked cases of the ONNX operators that the importer decomposes. They are here because they need the executor too.

mod classical;
mod decoders;
#[path = "../../../ir/import/tests/models/mod.rs"]
mod models;
mod paddle;
mod runtime;
mod strings;

use models::*;
use oarlock_executor::{Executor, Options, TensorView};

/// A shape and its elements.
type Array<'a> = (&'a [usize], &'a [f32]);

const SQUARE: Array = (&[2, 2], &[1.0, 2.0, 3.0, 4.0]);

/// Runs a graph from `x` to `y`, with the rank of `x` declared and not, optimised and not.
#[track_caller]
fn check(opset: i64, graph: Message, (shape, elements): Array, expected: Array) {
    let declarations = [graph.clone().input("x", FLOAT, &vec![-1; shape.len()]), graph.unranked_input("x", FLOAT)];
    for graph in declarations {
        let program = oarlock_import::load_bytes(&graph.model(opset).0, &Default::default()).unwrap();
        for optimize in [true, false] {
            let executor = Executor::new(program.clone(), Options::default().optimize(optimize)).unwrap();
            let outputs = executor.run([("x", TensorView::new(shape, elements).unwrap())]).unwrap();
            let got = outputs["y"].as_slice::<f32>().unwrap();
            assert_eq!(outputs["y"].shape(), expected.0);
            assert!(got.iter().zip(expected.1).all(|(got, expected)| (got - expected).abs() < 1e-5), "{got:?}");
        }
    }
}

fn only(node: Message) -> Message {
    graph([node], "y")
}

fn as_float(node: Message) -> Message {
    graph([node, models::node("Cast", "whole", "y").int("to", FLOAT)], "y")
}

#[test]
fn softmax_spans_all_later_axes_only_before_opset_13() {
    let softmax = || only(node("Softmax", "x", "y").int("axis", 0));
    check(11, softmax(), (&[2, 2], &[0.0; 4]), (&[2, 2], &[0.25; 4]));
    check(13, softmax(), (&[2, 2], &[0.0; 4]), (&[2, 2], &[0.5; 4]));
}

#[test]
fn a_size_is_inferred_beside_an_empty_axis_that_is_copied() {
    let flatten = only(node("Reshape", "x shape", "y")).initializer(ints("shape", &[2], &[0, -1]));
    check(13, flatten, (&[0, 2, 3], &[]), (&[0, 6], &[]));
}

#[test]
fn a_flat_channel_is_normalised_to_its_bias_by_the_batchs_own_statistics() {
    let batch = only(node("BatchNormalization", "x one half half one", "y mean variance").int("training_mode", 1));
    let batch = batch.initializer(floats("one", &[1], &[1.0])).initializer(floats("half", &[1], &[0.5]));
    for value in [1234.567, -9999.9, 1e20] {
        check(15, batch.clone(), (&[2, 1, 3], &[value; 6]), (&[2, 1, 3], &[0.5; 6]));
    }
}

#[test]
fn the_first_error_function_takes_integers() {
    let nodes =
        [node("Cast", "x", "a").int("to", INT64), node("Erf", "a", "b"), node("Cast", "b", "y").int("to", FLOAT)];
    check(9, graph(nodes, "y"), (&[3], &[-7.0, 1.0, 9.0]), (&[3], &[-1.0, 0.0, 1.0]));
}

#[test]
fn attributes_that_became_inputs_mean_the_same() {
    let row: Array = (&[1, 2], &[3.0, 4.0]);
    check(9, only(node("Slice", "x", "y").ints("starts", &[1]).ints("ends", &[9])), SQUARE, row);
    let list = |name, value| ints(name, &[1], &[value]);
    let backwards = only(node("Slice", "x starts ends _ steps", "y")).initializer(list("starts", 1));
    check(10, backwards.initializer(list("ends", 0)).initializer(list("steps", -1)), SQUARE, row);
    let clipped: Array = (&[2, 2], &[1.0, 2.0, 2.5, 2.5]);
    check(7, only(node("Clip", "x", "y").float("max", 2.5)), SQUARE, clipped);
    check(11, only(node("Clip", "x _ most", "y")).initializer(floats("most", &[], &[2.5])), SQUARE, clipped);
}

#[test]
fn the_first_opsets_broadcast_from_an_axis_and_take_shapes_as_attributes() {
    let (pair, image): (_, Array) = (floats("pair", &[2], &[10.0, 20.0]), (&[1, 2, 2], &[-1.0, 2.0, -3.0, -4.0]));
    let slopes = only(node("PRelu", "x pair", "y")).initializer(pair.clone());
    check(6, slopes, image, (&[1, 2, 2], &[-10.0, 2.0, -60.0, -80.0]));
    let square = node("Reshape", "x", "square").ints("shape", &[2, 2]).ints("consumed_inputs", &[0]);
    let add = |node: Message| graph([square.clone(), node.int("broadcast", 1)], "y").initializer(pair.clone());
    check(1, add(node("Add", "square pair", "y").int("axis", 0)), SQUARE, (&[2, 2], &[11.0, 12.0, 23.0, 24.0]));
    check(1, add(node("Add", "square pair", "y")), SQUARE, (&[2, 2], &[11.0, 22.0, 13.0, 24.0]));
    check(1, only(node("Concat", "x x", "y")), (&[1, 1], &[7.0]), (&[1, 2], &[7.0; 2]));
    let tile = only(node("Tile", "x two axis", "y")).initializer(floats("two", &[], &[2.0]));
    check(1, tile.initializer(floats("axis", &[], &[0.0])), (&[1, 2], &[1.0, 2.0]), (&[2, 2], &[1.0, 2.0, 1.0, 2.0]));
    let casts = [node("Cast", "x", "whole").text("to", "INT32"), node("Cast", "whole", "y").text("to", "FLOAT")];
    check(1, graph(casts, "y"), (&[], &[2.5]), (&[], &[2.0]));
    let wider = only(node("Upsample", "x", "y").float("height_scale", 1.0).float("width_scale", 2.0));
    check(1, wider, (&[1, 1, 1, 2], &[1.0, 2.0]), (&[1, 1, 1, 4], &[1.0, 1.0, 2.0, 2.0]));
    check(6, only(node("Dropout", "x", "y").int("is_test", 1)), SQUARE, SQUARE);
}

#[test]
fn random_choices_have_the_shares_that_are_asked_for() {
    let mean = |nodes: &[Message], x: &[f32]| {
        let nodes = [nodes, &[node("Cast", "drawn", "all").int("to", FLOAT), node("ReduceMean", "all", "y")]].concat();
        let graph = graph(nodes, "y").input("x", FLOAT, &[1, -1]).initializer(tensor("yes", BOOL, &[]).number(5, 1));
        let program = oarlock_import::load_bytes(&graph.model(13).0, &Default::default()).unwrap();
        let executor = Executor::new(program, Options::default()).unwrap();
        executor.run([("x", TensorView::new(&[1, x.len()], x).unwrap())]).unwrap()["y"].as_slice::<f32>().unwrap()[0]
    };
    let never = f32::NEG_INFINITY;
    let classes =
        mean(&[node("Multinomial", "x", "drawn").int("sample_size", 10_000)], &[never, 0.0, 3_f32.ln(), never]);
    let [values, mask] =
        ["drawn", "_ drawn"].map(|outputs| mean(&[node("Dropout", "x _ yes", outputs)], &[1.0; 10_000]));
    assert!((classes - 1.75).abs() < 0.02 && (mask - 0.5).abs() < 0.02 && values == 2.0 * mask);
}

#[test]
fn the_oldest_resize_rounds_up_where_it_shrinks() {
    let resize = only(node("Resize", "x scales", "y")).initializer(floats("scales", &[2], &[2.0, 0.6]));
    check(10, resize, (&[1, 4], &[1.0, 2.0, 3.0, 4.0]), (&[2, 2], &[1.0, 3.0, 1.0, 3.0]));
}

#[test]
fn parameters_follow_the_channel_axis() {
    let image: Array = (&[1, 2, 2], SQUARE.1);
    let with_parameters =
        |node| only(node).initializer(floats("a", &[2], &[1.0, 4.0])).initializer(floats("b", &[2], &[0.0, 1.0]));
    let batch = node("BatchNormalization", "x a b b a", "y").float("epsilon", 0.0);
    check(15, with_parameters(batch), image, (&[1, 2, 2], &[1.0, 2.0, 5.0, 7.0]));
    let instance = node("InstanceNormalization", "x a b", "y").float("epsilon", 0.0);
    check(15, with_parameters(instance), image, (&[1, 2, 2], &[-1.0, 1.0, -3.0, 5.0]));
    check(15, only(node("GlobalAveragePool", "x", "y")), image, (&[1, 2, 1], &[1.5, 3.5]));
}

#[test]
fn quantising_rounds_to_even_and_saturates() {
    let nodes = [node("QuantizeLinear", "x scale zero", "q"), node("DequantizeLinear", "q scale zero", "y")];
    let uint8 = 2;
    let graph = graph(nodes, "y").initializer(floats("scale", &[], &[2.0]));
    let graph = graph.initializer(tensor("zero", uint8, &[]).number(5, 10));
    check(13, graph, (&[4], &[1.0, 3.0, -100.0, 1000.0]), (&[4], &[0.0, 4.0, -20.0, 490.0]));
}

#[test]
fn positions_become_masks_and_indices() {
    check(14, only(node("Trilu", "x", "y").int("upper", 0)), SQUARE, (&[2, 2], &[1.0, 0.0, 3.0, 4.0]));
    check(13, only(node("Hardmax", "x", "y").int("axis", 0)), SQUARE, (&[2, 2], &[0.0, 0.0, 1.0, 1.0]));
    check(13, as_float(node("NonZero", "x", "whole")), (&[3], &[0.5, 0.0, f32::NAN]), (&[1, 2], &[0.0, 2.0]));
    let hot = only(node("OneHot", "x depth values", "y")).initializer(ints("depth", &[], &[3]));
    let hot = hot.initializer(floats("values", &[2], &[0.0, 9.0]));
    check(11, hot, (&[2], &[-1.0, 0.0]), (&[2, 3], &[0.0, 0.0, 9.0, 9.0, 0.0, 0.0]));
}

#[test]
fn einsum_contracts_and_takes_diagonals() {
    let einsum = |inputs, equation| only(node("Einsum", inputs, "y").text("equation", equation));
    check(12, einsum("x x", "ij, jk -> ki"), SQUARE, (&[2, 2], &[7.0, 15.0, 10.0, 22.0]));
    check(12, einsum("x x", "bi,bi->b"), SQUARE, (&[2], &[5.0, 25.0]));
    check(12, einsum("x", "ii"), SQUARE, (&[], &[5.0]));
}

#[test]
fn running_products_cover_any_length() {
    let product = only(node("CumProd", "x axis", "y").int("reverse", 1).int("exclusive", 1));
    let product = product.initializer(ints("axis", &[], &[0]));
    check(26, product, (&[5], &[1.0, 2.0, 3.0, 4.0, 5.0]), (&[5], &[120.0, 60.0, 20.0, 5.0, 1.0]));
}

#[test]
fn a_loop_stops_at_its_bodys_condition_with_or_without_an_initial_one() {
    let body = graph([node("Not", "go", "stop"), node("Concat", "v x", "w").int("axis", 0)], "stop w");
    let body = body.input("trip", INT64, &[]).input("go", BOOL, &[]).unranked_input("v", FLOAT);
    for inputs in ["two _ x", "two yes x"] {
        let graph = only(node("Loop", inputs, "y").subgraph("body", body.clone())).initializer(ints("two", &[], &[2]));
        check(18, graph.initializer(tensor("yes", BOOL, &[]).number(5, 1)), (&[1], &[7.0]), (&[2], &[7.0; 2]));
    }
}

#[test]
fn scan_goes_along_the_axis_and_direction_that_it_is_given() {
    let body =
        graph([node("Add", "sum column", "next")], "next next").input("sum", FLOAT, &[2]).input("column", FLOAT, &[2]);
    let scan = node("Scan", "zeros x", "total y").subgraph("body", body).int("num_scan_inputs", 1);
    let scan = only(scan.ints("scan_input_axes", &[1]).ints("scan_input_directions", &[1]));
    check(16, scan.initializer(floats("zeros", &[2], &[0.0; 2])), SQUARE, (&[2, 2], &[2.0, 4.0, 3.0, 7.0]));
}

#[test]
fn a_recurrent_layer_stops_at_each_sequences_length() {
    let layer = node("RNN", "x one one _ lengths", "y").int("hidden_size", 1).text("direction", "bidirectional");
    let layer = only(layer.texts("activations", "Relu Relu")).initializer(floats("one", &[2, 1, 1], &[1.0; 2]));
    let layer = layer.initializer(tensor("lengths", INT32, &[2]).numbers(5, &[2, 1]));
    // With unit weights, each direction gives the running sums of the sequences [1, 3] and [2].
    check(14, layer, (&[2, 2, 1], SQUARE.1), (&[2, 2, 2, 1], &[1.0, 2.0, 4.0, 2.0, 4.0, 0.0, 3.0, 0.0]));
}

#[test]
fn an_lstm_takes_its_gates_in_onnxs_order() {
    let layer = node("LSTM", "x w r", "_ y").int("hidden_size", 1).texts("activations", "Relu Relu Relu");
    let layer = only(layer).initializer(floats("w", &[1, 4, 1], &[2.0, 3.0, 5.0, 7.0]));
    // The memory is 2 * 7, then 5 * 14 + 2 * 7, and the output 3 times that.
    check(14, layer.initializer(floats("r", &[1, 4, 1], &[0.0; 4])), (&[2, 1, 1], &[1.0; 2]), (&[1, 1, 1], &[252.0]));
}

#[test]
fn causal_attention_sees_only_earlier_values() {
    let nodes =
        [node("Reshape", "x shape", "values"), node("Attention", "zeros zeros values", "y").int("is_causal", 1)];
    let graph = graph(nodes, "y").initializer(ints("shape", &[4], &[1, 1, 2, 2]));
    check(
        23,
        graph.initializer(floats("zeros", &[1, 1, 2, 1], &[0.0; 2])),
        SQUARE,
        (&[1, 1, 2, 2], &[1.0, 2.0, 2.0, 3.0]),
    );
}

#[test]
fn suppression_drops_the_lesser_of_two_boxes_that_overlap() {
    let boxes = floats("boxes", &[1, 3, 4], &[0.0, 0.0, 1.0, 1.0, 0.0, 0.1, 1.0, 1.1, 5.0, 5.0, 6.0, 6.0]);
    let graph = as_float(node("NonMaxSuppression", "boxes x most overlap", "whole")).initializer(boxes);
    let graph = graph.initializer(ints("most", &[], &[9])).initializer(floats("overlap", &[], &[0.5]));
    check(11, graph, (&[1, 1, 3], &[0.8, 0.9, 0.1]), (&[2, 3], &[0.0, 0.0, 1.0, 0.0, 0.0, 2.0]));
}

#[test]
fn grid_sample_mixes_neighbours_and_pads_with_zeros() {
    let sample =
        only(node("GridSample", "x grid", "y")).initializer(floats("grid", &[1, 1, 2, 2], &[0.0, 0.0, 1.0, -0.5]));
    check(20, sample, (&[1, 1, 2, 2], SQUARE.1), (&[1, 1, 1, 2], &[2.5, 1.0]));
}

#[test]
fn a_deformable_convolution_moves_each_tap() {
    let graph = only(node("DeformConv", "x weights offsets", "y"));
    let graph = graph.initializer(floats("weights", &[1, 1, 1, 2], &[1.0, 10.0]));
    // The first tap of the first window moves half a row down, and the second tap of the second a column to the left.
    let graph = graph.initializer(floats("offsets", &[1, 4, 2, 1], &[0.5, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, -1.0]));
    check(19, graph, (&[1, 1, 2, 2], SQUARE.1), (&[1, 1, 2, 1], &[22.0, 33.0]));
}

#[test]
fn a_transform_pads_its_signal_to_the_length_given() {
    let nodes = [node("Reshape", "x shape", "signal"), node("DFT", "signal length", "y").int("onesided", 1)];
    let graph = graph(nodes, "y").initializer(ints("shape", &[3], &[1, -1, 1])).initializer(ints("length", &[], &[4]));
    check(17, graph, (&[2], &[1.0, 2.0]), (&[1, 3, 2], &[3.0, 0.0, 1.0, -2.0, -1.0, 0.0]));
}

#[test]
fn a_short_time_transform_windows_each_whole_frame() {
    let graph = || {
        let graph = only(node("STFT", "x step window", "y")).initializer(ints("step", &[], &[2]));
        graph.initializer(floats("window", &[2], &[2.0, 1.0]))
    };
    let spectra = [9.0, 0.0, 7.0, 0.0, 8.0, 0.0, 4.0, 0.0];
    check(17, graph(), (&[1, 5], &[4.0, 1.0, 3.0, 2.0, 9.0]), (&[1, 2, 2, 2], &spectra));
    check(17, graph(), (&[1, 1, 1], &[4.0]), (&[1, 0, 2, 2], &[]));
}

#[test]
fn a_transform_finds_out_at_run_time_whether_its_signal_is_complex() {
    let graph = || only(node("DFT", "x", "y"));
    check(17, graph(), (&[1, 2, 1], &[1.0, 2.0]), (&[1, 2, 2], &[3.0, 0.0, -1.0, 0.0]));
    check(17, graph(), (&[1, 2, 2], &[1.0, 4.0, 2.0, 1.0]), (&[1, 2, 2], &[3.0, 5.0, -1.0, 3.0]));
}

#[test]
fn a_negative_real_bin_has_the_phase_plus_pi_as_exporters_spell_it() {
    let nodes = [
        node("Reshape", "x shape", "signal"),
        node("DFT", "signal", "spectrum").int("onesided", 1),
        node("Gather", "spectrum one", "imaginary").int("axis", 2),
        node("Sign", "imaginary", "y"),
    ];
    let graph =
        || graph(nodes.clone(), "y").initializer(ints("shape", &[3], &[1, -1, 1])).initializer(ints("one", &[], &[1]));
    // The bins are -10, 2 - 2i and -2, and then their negatives.
    check(17, graph(), (&[4], &[-2.0, -1.0, -4.0, -3.0]), (&[1, 3], &[1.0, -1.0, 1.0]));
    check(17, graph(), (&[4], &[2.0, 1.0, 4.0, 3.0]), (&[1, 3], &[0.0, 1.0, 0.0]));
}

#[test]
fn a_determinant_pivots_and_may_be_zero() {
    let matrices = [0.0, 2.0, 1.0, 3.0, 0.0, 0.0, 1.0, 1.0, 4.0, 0.0, 1.0, 2.0, 0.0, 3.0, 4.0, 0.0, 5.0, 6.0];
    check(11, only(node("Det", "x", "y")), (&[2, 3, 3], &matrices), (&[2], &[-21.0, 0.0]));
}

#[test]
fn unique_keeps_the_order_that_is_asked_for() {
    let unique = |sorted| only(node("Unique", "x", "y").int("sorted", sorted));
    check(11, unique(1), (&[5], &[3.0, 1.0, 3.0, 2.0, 1.0]), (&[3], &[1.0, 2.0, 3.0]));
    check(11, unique(0), (&[5], &[3.0, 1.0, 3.0, 2.0, 1.0]), (&[3], &[3.0, 1.0, 2.0]));
    check(11, unique(1), (&[0], &[]), (&[0], &[]));
}
