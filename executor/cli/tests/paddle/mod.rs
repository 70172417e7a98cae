//! Worked cases of the Paddle operations that are not one instruction. `cargo xtask paddle` has many more.

#[path = "../../../../ir/import/tests/paddle/writer.rs"]
mod writer;

use oarlock_executor::{Executor, Options, TensorView};
use serde_json::{Value, json};
use writer::*;

use super::{Array, SQUARE};

/// Runs operations from value 1 to value 99, with the sizes of the input declared and not, optimised and not.
#[track_caller]
fn check(operations: &[Operation], records: &[Vec<u8>], (shape, elements): Array, expected: Array) {
    let folder = tempfile::tempdir().unwrap();
    for dims in [vec![-1; shape.len()], shape.iter().map(|&size| size as i64).collect()] {
        save(folder.path(), &[&[data(1, "x", &dims)], operations, &[fetch(99, 0)]].concat(), records);
        for optimize in [true, false] {
            let executor = Executor::load(folder.path(), Options::default().optimize(optimize)).unwrap();
            let outputs = executor.run([("x", TensorView::new(shape, elements).unwrap())]).unwrap();
            let got = outputs["fetch_name_0"].as_slice::<f32>().unwrap();
            assert_eq!(outputs["fetch_name_0"].shape(), expected.0);
            let close = |(got, expected): (&f32, &f32)| got == expected || (got - expected).abs() < 1e-5;
            assert!(got.iter().zip(expected.1).all(close), "{got:?}");
        }
    }
}

#[test]
fn a_flat_channel_is_normalised_to_its_bias_by_the_batchs_own_statistics() {
    let batch = op("batch_norm", &[1, 2, 2, 2, 2]).with(json!({"is_test": false, "epsilon": 1e-5})).floats(99, 4);
    let operations = [parameter(2, "half", &[1]), batch];
    check(&operations, &[record(&[1], &[0.5])], (&[2, 1, 1, 3], &[-9999.9; 6]), (&[2, 1, 1, 3], &[0.5; 6]));
}

#[test]
fn a_convolution_and_its_batch_norm_become_one_kernel() {
    let window = json!({"strides": [1, 1], "paddings": [0, 0, 1, 0], "groups": 1, "data_format": "NCHW"});
    let operations = [
        parameter(2, "a", &[1, 1, 1, 2]),
        parameter(3, "mean", &[1]),
        parameter(4, "variance", &[1]),
        op("conv2d", &[1, 2]).with(window).floats(5, 4),
        op("batch_norm_", &[5, 3, 4, 3, 4]).with(json!({"is_test": true, "epsilon": 0.0})).floats(6, 4).floats(7, 1),
        op("relu", &[6]).floats(99, 4),
    ];
    let records = [record(&[1, 1, 1, 2], &[10.0, -1.0]), record(&[1], &[2.0]), record(&[1], &[4.0])];
    check(&operations, &records, (&[1, 1, 2, 2], SQUARE.1), (&[1, 1, 2, 2], &[1.0, 10.0, 0.0, 28.0]));
    let folder = tempfile::tempdir().unwrap();
    let path =
        save(folder.path(), &[&[data(1, "x", &[-1, 1, -1, -1])], &operations[..], &[fetch(99, 0)]].concat(), &records);
    let program = oarlock_executor::read_model(path, &Options::default()).unwrap();
    let program = oarlock_executor::optimize(&program, &Options::default()).unwrap();
    let names = program.instructions().map(|instruction| instruction.op().name());
    assert!(names.filter(|name| !matches!(*name, "constant" | "transpose")).eq(["conv"]));
}

#[test]
fn pools_divide_as_paddle_does() {
    let pool = |size, more: Value| {
        let attributes = json!({"strides": [1, 2], "paddings": [0, 0], "pooling_type": "avg"});
        [int_array(2, &[1, size]), op("pool2d", &[1, 2]).with(attributes).with(more).floats(99, 4)]
    };
    let row: Array = (&[1, 1, 1, 5], &[1.0, 2.0, 3.0, 4.0, 8.0]);
    check(&pool(3, json!({"adaptive": true})), &[], row, (&[1, 1, 1, 3], &[1.5, 3.0, 6.0]));
    check(&pool(2, json!({"ceil_mode": true, "exclusive": false})), &[], row, (&[1, 1, 1, 3], &[1.5, 3.5, 8.0]));
    check(&pool(2, json!({"global_pooling": true})), &[], row, (&[1, 1, 1, 1], &[3.6]));
}

#[test]
fn the_nearest_neighbour_is_found_in_single_precision() {
    // Element 11 of 22 lies exactly on element 13 of 26, but the rounded ratio falls short of it.
    let row = Vec::from_iter((0..26).map(|at| at as f32));
    let size = json!({"out_h": 1, "out_w": 22});
    let expected = Vec::from_iter((0..22).map(|at| (at * 26 / 22 - usize::from(at == 11)) as f32));
    let resize = op("nearest_interp", &[1, 0, 0, 0]).with(size).floats(99, 4);
    check(&[resize], &[], (&[1, 1, 1, 26], &row), (&[1, 1, 1, 22], &expected));
}

#[test]
fn the_last_position_is_a_slice_that_ends_at_zero() {
    let slice = op("slice", &[1, 2, 3]).with(json!({"axes": [1], "decrease_axis": [1]})).floats(99, 1);
    check(&[int_array(2, &[-1]), int_array(3, &[0]), slice], &[], SQUARE, (&[2], &[2.0, 4.0]));
}

#[test]
fn infinities_are_read_as_such() {
    let lowest = full(2, "f32", &[], json!({"#": "0.a_f64", "VD": "-INF"}));
    check(&[lowest, op("add", &[1, 2]).floats(99, 2)], &[], SQUARE, (&[2, 2], &[f32::NEG_INFINITY; 4]));
}

#[test]
fn a_causal_softmax_leaves_out_later_keys() {
    let scores = (&[1, 1, 2, 2][..], SQUARE.1);
    let second = 1.0 / (1.0 + (-1_f32).exp());
    let softmax = op("fused_softmax_mask_upper_triangle", &[1]).floats(99, 4);
    check(&[softmax], &[], scores, (scores.0, &[1.0, 0.0, 1.0 - second, second]));
}

#[test]
fn a_change_in_place_is_seen_outside_its_branch() {
    let set = json!({"axes": [0], "decrease_axes": [0], "shape": [1], "values": [7.0]});
    let changing = [int_array(3, &[0]), int_array(4, &[1]), op("set_value_", &[1, 3, 4, 4]).with(set).floats(5, 2)];
    let regions = [[&changing[..], &[op("2.yield", &[])]].concat(), vec![op("2.yield", &[])]];
    for (condition, expected) in [(1, [7.0, 7.0, 3.0, 4.0]), (0, [1.0, 2.0, 3.0, 4.0])] {
        let branch = op("if", &[2]).region(&[], &regions[0]).region(&[], &regions[1]);
        let operations = [full(2, "bool", &[], condition), branch, op("assign", &[1]).floats(99, 2)];
        check(&operations, &[], SQUARE, (&[2, 2], &expected));
    }
}

#[test]
fn a_loop_carries_values_and_fills_an_array() {
    let body = [
        op("array_write_", &[2, -2, -1]).array(10),
        op("increment", &[-1]).with(json!({"value": 1.0})).gives(11, "i64", &[]),
        op("less_than", &[11, 4]).gives(12, "bool", &[]),
        op("add", &[-2, -2]).floats(13, 1),
        op("2.yield", &[12, 11, 13]),
    ];
    let repeat = op("while", &[5, 3, 1]).region(&[(-1, "i64", &[]), (-2, "f32", &[-1])], &body);
    let operations = [
        op("create_array", &[]).array(2),
        full(3, "i64", &[], 0),
        full(4, "i64", &[], 3),
        full(5, "bool", &[], 1),
        repeat.gives(6, "i64", &[]).floats(7, 1),
        op("array_to_tensor", &[2]).with(json!({"axis": 1, "use_stack": true})).floats(99, 2),
    ];
    check(&operations, &[], (&[2], &[1.0, 3.0]), (&[2, 3], &[1.0, 2.0, 4.0, 3.0, 6.0, 12.0]));
}

#[test]
fn recurrent_gates_are_in_paddles_order() {
    let sigmoid = |x: f32| 1.0 / (1.0 + (-x).exp());
    let lstm = sigmoid(4.0) * (sigmoid(2.0) + sigmoid(1.0) * 3_f32.tanh()).tanh();
    let gru = sigmoid(2.0) + (1.0 - sigmoid(2.0)) * (2.0 + sigmoid(1.0)).tanh();
    for (mode, gates, states, expected) in [("LSTM", 4, &[1, 1][..], lstm), ("GRU", 3, &[1], gru)] {
        let attributes = json!({"mode": mode, "num_layers": 1, "hidden_size": 1, "is_test": true});
        let operations = [
            parameter(2, "a", &[gates, 1]),
            full(3, "f32", &[gates, 1], 1.0),
            full(4, "f32", &[gates], 0.0),
            op("0.combine", states).list(5, states.len()),
            op("0.combine", &[2, 3, 4, 4]).list(6, 4),
            op("rnn_", &[1, 5, 6, 0, 0]).with(attributes).floats(99, 3),
        ];
        let weights = record(&[gates as u8, 1], &[0.0, 1.0, 2.0, 3.0][..gates as usize]);
        check(&operations, &[weights], (&[1, 1, 1], &[1.0]), (&[1, 1, 1], &[expected]));
    }
}

#[test]
fn an_assertion_fails_the_run_also_from_a_branch_that_gives_nothing() {
    let assertion = [
        full(3, "f32", &[], 0.0),
        op("less_than", &[3, 1]).gives(4, "bool", &[-1]),
        op("0.combine", &[1]).list(5, 1),
        op("assert", &[4, 5]).with(json!({"summarize": 20})),
    ];
    let taken = [&assertion[..], &[op("2.yield", &[])]].concat();
    let other = [op("2.yield", &[])];
    let branch = [full(2, "bool", &[], 1), op("if", &[2]).region(&[], &taken).region(&[], &other)];
    let folder = tempfile::tempdir().unwrap();
    for (operations, optimize) in [&assertion[..], &branch].into_iter().flat_map(|all| [(all, true), (all, false)]) {
        save(folder.path(), &[&[data(1, "x", &[-1])], operations, &[fetch(1, 0)]].concat(), &[]);
        let executor = Executor::load(folder.path(), Options::default().optimize(optimize)).unwrap();
        let run = |x: f32| executor.run([("x", TensorView::new(&[2], &[1.0, x]).unwrap())]);
        assert!(run(-1.0).unwrap_err().to_string().contains("\"%4\" (assert)\n  its condition is false"));
        assert!(run(2.0).is_ok());
    }
}

#[test]
fn suppression_lists_the_class_the_score_and_the_box() {
    // The second box is half of the first, and the third is far from both.
    let boxes = [record(&[1, 3, 4], &[0.0, 0.0, 2.0, 2.0, 0.0, 0.0, 2.0, 1.0, 5.0, 5.0, 6.0, 6.0])];
    let scores: Array = (&[1, 3, 3], &[0.9, 0.9, 0.9, 0.5, 0.1, 0.2, 0.8, 0.6, 0.1]);
    let limits =
        json!({"score_threshold": 0.15, "nms_top_k": -1, "keep_top_k": 2, "background_label": 0, "normalized": true});
    let suppress = |name, operands, more| {
        [parameter(2, "boxes", &[1, 3, 4]), op(name, operands).with(limits.clone()).with(more).floats(99, 2)]
    };
    let greedy = suppress("multiclass_nms3", &[2, 1, 0], json!({"nms_threshold": 0.4, "nms_eta": 1.0}));
    check(&greedy, &boxes, scores, (&[2, 6], &[1.0, 0.5, 0.0, 0.0, 2.0, 2.0, 2.0, 0.8, 0.0, 0.0, 2.0, 2.0]));
    check(&greedy, &boxes, (scores.0, &[0.0; 9]), (&[0, 6], &[]));
    let decay = json!({"post_threshold": 0.5, "use_gaussian": true, "gaussian_sigma": 0.4});
    let lowered = 0.6 * (-0.1_f32).exp();
    let rows = [2.0, 0.8, 0.0, 0.0, 2.0, 2.0, 2.0, lowered, 0.0, 0.0, 2.0, 1.0];
    check(&suppress("matrix_nms", &[2, 1], decay), &boxes, scores, (&[2, 6], &rows));
}

#[test]
fn a_yolo_head_gives_clipped_boxes_in_pixels_where_it_is_sure() {
    let head =
        json!({"anchors": [8, 40], "class_num": 1, "conf_thresh": 0.3, "downsample_ratio": 16, "clip_bbox": true});
    let decode = |boxes, scores| {
        let yolo = op("yolo_box", &[1, 2]).with(head.clone()).floats(boxes, 3).floats(scores, 3);
        [full(2, "i32", &[1, 2], 64), yolo]
    };
    // One row of two cells. All is 0 but the first cell's confidence, so the second's box is centred and of the anchor's size.
    let x: Array = (&[1, 6, 1, 2], &[0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, -9.0, 0.0, 0.0, 0.0]);
    check(&decode(99, 3), &[], x, (&[1, 2, 4], &[0.0, 0.0, 0.0, 0.0, 40.0, 0.0, 56.0, 63.0]));
    check(&decode(3, 99), &[], x, (&[1, 2, 1], &[0.0, 0.25]));
}

#[test]
fn each_class_suppresses_its_own_boxes_and_lists_them_by_region() {
    // The two regions have one box in class 0, and lie apart in class 1.
    let near = [0.0, 0.0, 2.0, 2.0];
    let far = [5.0, 5.0, 6.0, 6.0];
    let boxes = [record(&[2, 2, 4], [near, near, near, far].as_flattened())];
    let limits = json!({"score_threshold": 0.1, "nms_top_k": -1, "keep_top_k": 5, "background_label": -1});
    let overlap = json!({"nms_threshold": 0.5, "nms_eta": 1.0, "normalized": true});
    let suppress = op("multiclass_nms3", &[2, 1, 3]).with(limits).with(overlap).floats(99, 2);
    let operations = [parameter(2, "boxes", &[2, 2, 4]), full(3, "i32", &[1], 2), suppress];
    let rows = [[0.0, 0.6, 0.0, 0.0, 2.0, 2.0], [1.0, 0.3, 0.0, 0.0, 2.0, 2.0], [1.0, 0.9, 5.0, 5.0, 6.0, 6.0]];
    check(&operations, &boxes, (&[2, 2], &[0.5, 0.3, 0.6, 0.9]), (&[3, 6], rows.as_flattened()));
    check(&operations, &boxes, (&[2, 2], &[0.0; 4]), (&[0, 6], &[]));
}

#[test]
fn plain_suppression_prefers_the_earlier_box() {
    let nms = op("nms", &[1]).with(json!({"threshold": 0.4})).gives(2, "i64", &[-1]);
    let boxes = [0.0, 0.0, 2.0, 1.0, 0.0, 0.0, 2.0, 2.0, 5.0, 5.0, 6.0, 6.0];
    check(&[nms, op("cast", &[2]).floats(99, 1)], &[], (&[3, 4], &boxes), (&[2], &[0.0, 2.0]));
}

#[test]
fn priors_are_centred_on_their_cells() {
    let sizes = json!({"min_sizes": [2.0], "aspect_ratios": [4.0], "variances": [0.1, 0.1, 0.2, 0.2]});
    let grid = json!({"step_w": 0.0, "step_h": 0.0, "offset": 0.5});
    let operations =
        [full(2, "f32", &[1, 1, 4, 8], 0.0), op("prior_box", &[1, 2]).with(sizes).with(grid).floats(99, 4)];
    let boxes =
        [[0.125, 0.25, 0.375, 0.75], [0.0, 0.375, 0.5, 0.625], [0.625, 0.25, 0.875, 0.75], [0.5, 0.375, 1.0, 0.625]];
    check(&operations, &[], (&[1, 1, 1, 2], &[0.0; 2]), (&[1, 2, 2, 4], boxes.as_flattened()));
}

#[test]
fn a_code_moves_and_grows_its_prior() {
    let prior = [record(&[1, 4], &[0.0, 0.0, 2.0, 4.0])];
    let coder = |kind| {
        let attributes =
            json!({"code_type": kind, "box_normalized": true, "axis": 0, "variance": [0.5, 0.5, 1.0, 1.0]});
        [parameter(2, "prior", &[1, 4]), op("box_coder", &[2, 0, 1]).with(attributes).floats(99, 3)]
    };
    let code = [2.0, 0.0, 0.0, 2_f32.ln()];
    let corners = [2.0, -2.0, 4.0, 6.0];
    check(&coder("decode_center_size"), &prior, (&[1, 1, 4], &code), (&[1, 1, 4], &corners));
    check(&coder("encode_center_size"), &prior, (&[1, 4], &corners), (&[1, 1, 4], &code));
}

#[test]
fn proposals_are_clipped_and_suppressed_and_never_none() {
    // The second anchor is half of the first, and the third reaches beyond the image.
    let anchors = [record(&[3, 4], &[0.0, 0.0, 2.0, 2.0, 0.0, 0.0, 2.0, 1.0, 5.0, 5.0, 9.0, 9.0])];
    let propose = |min_size| {
        let limits =
            json!({"pre_nms_top_n": 0, "post_nms_top_n": 0, "nms_thresh": 0.4, "min_size": min_size, "eta": 1.0});
        [
            full(2, "f32", &[1, 12, 1, 1], 0.0),
            full(3, "f32", &[1, 2], 8.0),
            parameter(4, "anchors", &[3, 4]),
            op("generate_proposals", &[1, 2, 3, 4, 4]).with(limits).floats(99, 2),
        ]
    };
    let scores: Array = (&[1, 3, 1, 1], &[0.2, 0.3, 0.9]);
    check(&propose(0.0), &anchors, scores, (&[2, 4], &[5.0, 5.0, 8.0, 8.0, 0.0, 0.0, 2.0, 1.0]));
    check(&propose(4.0), &anchors, scores, (&[1, 4], &[0.0; 4]));
}

#[test]
fn a_region_goes_to_the_level_of_its_size() {
    let levels = json!({"min_level": 2, "max_level": 4, "refer_level": 3, "refer_scale": 8});
    let operations = [
        full(2, "i32", &[2], 2),
        op("distribute_fpn_proposals", &[1, 2]).with(levels).list(3, 3).list(4, 3).gives(5, "i32", &[-1, 1]),
        op("cast", &[5]).floats(99, 2),
    ];
    let regions = [99.0, 8.0, 7.9, 16.0].map(|side| [0.0, 0.0, side, side]);
    check(&operations, &[], (&[4, 4], regions.as_flattened()), (&[4, 1], &[2.0, 1.0, 0.0, 3.0]));
}

#[test]
fn regions_are_pooled_from_their_own_images() {
    let bins =
        json!({"pooled_height": 1, "pooled_width": 1, "spatial_scale": 0.5, "sampling_ratio": 1, "aligned": true});
    let align = op("roi_align", &[1, 2, 3]).with(bins).floats(99, 4);
    let operations = [parameter(2, "regions", &[2, 4]), full(3, "i32", &[2], 1), align];
    let regions = [record(&[2, 4], &[0.0, 0.0, 4.0, 2.0, 2.0, 0.0, 4.0, 2.0])];
    check(&operations, &regions, (&[2, 1, 1, 2], SQUARE.1), (&[2, 1, 1, 1], &[1.5, 4.0]));
}

#[test]
fn a_deformable_convolution_reads_between_elements() {
    let window = json!({"strides": [1, 1], "paddings": [0, 0], "groups": 1, "deformable_groups": 1});
    let operations = [
        full(2, "f32", &[1, 2, 2, 2], 0.5),
        full(3, "f32", &[1, 1, 1, 1], 8.0),
        full(4, "f32", &[1, 1, 2, 2], 0.5),
        op("deformable_conv", &[1, 2, 3, 4]).with(window).floats(99, 4),
    ];
    check(&operations, &[], (&[1, 1, 2, 2], SQUARE.1), (&[1, 1, 2, 2], &[10.0, 6.0, 7.0, 4.0]));
}

#[test]
fn a_constant_may_take_one_size_from_an_operand() {
    let attributes = json!({"shape": [1, -1], "value": 7.0, "input_dim_idx": 0, "output_dim_idx": 1});
    check(&[op("full_batch_size_like", &[1]).with(attributes).floats(99, 2)], &[], SQUARE, (&[1, 2], &[7.0; 2]));
}
