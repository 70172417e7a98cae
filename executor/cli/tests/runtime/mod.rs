//! Models that ONNX Runtime runs, where the specification is silent or refuses them, or where only a run can tell a rank.

use oarlock_executor::{Executor, Options, TensorView};

use super::models::*;
use super::{Array, SQUARE, check, only};

const UINT8: i64 = 2;
const NAN: f32 = f32::NAN;

fn ramp(count: u8) -> Vec<f32> {
    (0..count).map(f32::from).collect()
}

fn small_ints(name: &str, shape: &[i64], values: &[i64]) -> Message {
    tensor(name, INT32, shape).numbers(5, values)
}

#[test]
fn a_concatenation_skips_a_part_without_length_whatever_its_other_sizes() {
    let after_past = only(node("Concat", "x new", "y").int("axis", 1)).initializer(floats("new", &[2, 2], SQUARE.1));
    check(13, after_past.clone(), (&[0, 0], &[]), SQUARE);
    check(13, after_past, (&[5, 0], &[]), SQUARE);
    let shape = [node("Concat", "past x", "all").int("axis", 1), node("Shape", "all", "sizes")];
    let shape = graph(shape.into_iter().chain([node("Cast", "sizes", "y").int("to", FLOAT)]), "y");
    check(13, shape.initializer(floats("past", &[1, 0], &[])), SQUARE, (&[2], &[2.0, 2.0]));
}

#[test]
fn an_empty_list_of_axes_squeezes_all() {
    let squeeze = only(node("Squeeze", "x axes", "y")).initializer(ints("axes", &[0], &[]));
    check(13, squeeze, (&[1, 2, 1], &[1.0, 2.0]), (&[2], &[1.0, 2.0]));
}

#[test]
fn a_pool_has_one_window_if_it_lacks_less_than_a_stride() {
    let pool = |name, stride| node(name, "x", "y").ints("kernel_shape", &[3]).ints("strides", &[stride]);
    let short: Array = (&[1, 1, 2], &[1.0, 5.0]);
    check(11, only(pool("MaxPool", 2)), short, (&[1, 1, 1], &[5.0]));
    check(11, only(pool("MaxPool", 1)), short, (&[1, 1, 0], &[]));
    check(11, only(pool("AveragePool", 3)), short, (&[1, 1, 1], &[3.0]));
    check(11, only(pool("AveragePool", 3).int("count_include_pad", 1)), short, (&[1, 1, 1], &[2.0]));
    check(19, only(pool("AveragePool", 3).int("count_include_pad", 1)), short, (&[1, 1, 1], &[3.0]));
}

#[test]
fn a_resize_by_a_third_picks_every_third_element() {
    let resize = node("Resize", "x _ scale", "y").text("coordinate_transformation_mode", "asymmetric");
    let resize = only(resize.text("nearest_mode", "floor")).initializer(floats("scale", &[1], &[1.0 / 3.0]));
    check(13, resize, (&[16], &ramp(16)), (&[5], &[0.0, 3.0, 6.0, 9.0, 12.0]));
}

#[test]
fn a_recurrent_entry_without_steps_ends_in_zeros() {
    let layer = only(node("RNN", "x w w _ lengths first", "_ y").int("hidden_size", 1).texts("activations", "Relu"))
        .initializer(floats("w", &[1, 1, 1], &[1.0]))
        .initializer(small_ints("lengths", &[2], &[0, 1]))
        .initializer(floats("first", &[1, 2, 1], &[5.0, 7.0]));
    check(14, layer, (&[1, 2, 1], &[1.0, 2.0]), (&[1, 2, 1], &[0.0, 9.0]));
}

#[test]
fn einsum_takes_any_rank_and_broadcasts_a_summed_axis() {
    let squares = || only(node("Einsum", "x x", "y").text("equation", "...i,...i->..."));
    check(12, squares(), SQUARE, (&[2], &[5.0, 25.0]));
    check(12, squares(), (&[2], &[3.0, 4.0]), (&[], &[25.0]));
    let product =
        only(node("Einsum", "x b", "y").text("equation", "ij,jk->ik")).initializer(floats("b", &[2, 2], SQUARE.1));
    check(12, product, (&[1, 1], &[2.0]), (&[1, 2], &[8.0, 12.0]));
}

/// Two batch entries of one head, whose keys and values are both `x`. Queries of zero make the result a mean of the values.
#[test]
fn attention_never_reads_the_unused_part_of_a_cache() {
    let cache: Array = (&[2, 1, 3, 1], &[1.0, 3.0, NAN, 4.0, NAN, f32::INFINITY]);
    let grouped = node("com.microsoft.GroupQueryAttention", "zeros zeros new x x last total", "y");
    let grouped = only(grouped.int("num_heads", 1).int("kv_num_heads", 1))
        .initializer(floats("zeros", &[2, 1, 1], &[0.0; 2]))
        .initializer(floats("new", &[2, 1, 1], &[8.0, 6.0]))
        .initializer(small_ints("last", &[2], &[2, 1]))
        .initializer(small_ints("total", &[], &[3]));
    check(21, grouped, cache, (&[2, 1, 1], &[4.0, 5.0]));
    let standard = only(node("Attention", "zeros x x _ _ _ lengths", "y"))
        .initializer(floats("zeros", &[2, 1, 1, 1], &[0.0; 2]))
        .initializer(ints("lengths", &[2], &[2, 1]));
    check(24, standard, cache, (&[2, 1, 1, 1], &[2.0, 4.0]));
}

/// A mask or the scores of this prompt would take 16 MiB. Queries of zero make each result the mean of the values so far.
#[test]
fn causal_attention_takes_memory_that_is_linear_in_the_length() {
    const LENGTH: usize = 2048;
    let standard = node("Attention", "zeros x x", "y").int("is_causal", 1).int("q_num_heads", 1).int("kv_num_heads", 1);
    let multi_head = node("com.microsoft.MultiHeadAttention", "zeros x x", "y").int("unidirectional", 1);
    let grouped = node("com.microsoft.GroupQueryAttention", "zeros x x _ _ last total", "y").int("kv_num_heads", 1);
    let x = Vec::from_iter((0..LENGTH).map(|position| position as f32));
    for attention in [standard, multi_head.int("num_heads", 1), grouped.int("num_heads", 1)] {
        let graph = graph([node("Sub", "x x", "zeros"), attention], "y")
            .input("x", FLOAT, &[1, -1, 1])
            .initializer(small_ints("last", &[1], &[LENGTH as i64 - 1]))
            .initializer(small_ints("total", &[], &[LENGTH as i64]));
        let program = oarlock_import::load_bytes(&graph.model(23).0, &Default::default()).unwrap();
        let executor = Executor::new(program, Options::default().threads(2).memory_limit(1 << 20)).unwrap();
        let outputs = executor.run([("x", TensorView::new(&[1, LENGTH, 1], &x).unwrap())]).unwrap();
        let means = outputs["y"].as_slice::<f32>().unwrap();
        assert!(means.len() == LENGTH && means.iter().zip(&x).all(|(mean, last)| (mean - last / 2.0).abs() < 1e-3));
    }
}

#[test]
fn a_rotation_of_half_a_head_takes_the_start_of_each_row_of_whole_tables() {
    let rotary = node("com.microsoft.RotaryEmbedding", "x place cosines sines", "y");
    let quarter_turn = only(rotary.int("num_heads", 1).int("rotary_embedding_dim", 2))
        .initializer(ints("place", &[1, 1], &[1]))
        .initializer(floats("cosines", &[2, 2], &[1.0, 1.0, 0.0, 0.5]))
        .initializer(floats("sines", &[2, 2], &[0.0, 0.0, 1.0, 0.5]));
    check(21, quarter_turn, (&[1, 1, 4], SQUARE.1), (&[1, 1, 4], &[-2.0, 1.0, 3.0, 4.0]));
}

/// As onnxruntime-genai's builder ties them. Every code is 9, which stands for one scale.
#[test]
fn a_4_bit_embedding_that_is_tied_to_the_head_is_stored_once() {
    const WORDS: usize = 256;
    let scales = Vec::from_iter((0..2 * WORDS).map(|index| (index / 2 % 4) as f32));
    let head = node("com.microsoft.MatMulNBits", "embedded codes scales", "y").int("K", 64).int("N", WORDS as i64);
    let nodes = [
        node("Reshape", "codes flat", "table"),
        node("com.microsoft.GatherBlockQuantized", "table x scales", "embedded").int("block_size", 32),
        head.int("block_size", 32).int("accuracy_level", 4),
    ];
    let model = (graph(nodes, "y").input("x", INT32, &[1]))
        .initializer(tensor("codes", UINT8, &[WORDS as i64, 2, 16]).field(9, [0x99; WORDS * 32]))
        .initializer(floats("scales", &[WORDS as i64, 2], &scales))
        .initializer(ints("flat", &[2], &[WORDS as i64, 32]));
    let program = oarlock_import::load_bytes(&model.model(21).0, &Default::default()).unwrap();
    let executor = Executor::new(program, Options::default()).unwrap();
    // The scales fit 16 bits, and the zero point is one `f32`.
    assert_eq!(executor.statistics().weight_bytes, WORDS * (32 + 2 * 2) + 4);
    let outputs = executor.run([("x", TensorView::new(&[1], &[2_i32]).unwrap())]).unwrap();
    for (word, got) in outputs["y"].as_slice::<f32>().unwrap().iter().enumerate() {
        assert!((got - (128 * (word % 4)) as f32).abs() < 1e-3, "word {word} has {got}");
    }
}

/// Every code is 5. Even rows are in the group with zero point 1 and scale 1, and odd rows in that with 2 and 10.
#[test]
fn reordered_groups_take_their_own_scales_and_zero_points() {
    let product = node("com.microsoft.MatMulNBits", "x codes scales zeros groups", "y");
    let product = only(product.int("K", 32).int("N", 1).int("block_size", 16))
        .initializer(tensor("codes", UINT8, &[1, 2, 8]).field(9, [0x55; 16]))
        .initializer(floats("scales", &[2], &[1.0, 10.0]))
        .initializer(tensor("zeros", UINT8, &[1]).field(9, [0x21]))
        .initializer(small_ints("groups", &[32], &[0, 1].repeat(16)));
    let mut x = [0.0; 32];
    x[..2].copy_from_slice(&[1.0, 2.0]);
    check(21, product.clone(), (&[1, 32], &x), (&[1, 1], &[64.0]));
    check(
        21,
        product.input("codes", UINT8, &[1, 2, 8]).input("zeros", UINT8, &[1]),
        (&[1, 32], &x),
        (&[1, 1], &[64.0]),
    );
}
