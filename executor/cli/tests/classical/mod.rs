//! Worked cases of `ai.onnx.ml`, its malformed models, and the places where Oarlock does not follow ONNX Runtime.

use oarlock_executor::ir::Definition;
use oarlock_executor::{DType, Executor, Options, RunOptions, Tensor, Type, Value};

use super::models::*;
use super::{check, only};

/// A tree whose node 0 tests the only feature against 1, and has the leaves 1 and 2 unless other children are given.
fn stump(operator: &str, outputs: &str, mode: &str, [if_passed, if_failed]: [i64; 2]) -> Message {
    node(&format!("ai.onnx.ml.TreeEnsemble{operator}"), "x", outputs)
        .ints("nodes_treeids", &[0; 3])
        .ints("nodes_nodeids", &[0, 1, 2])
        .ints("nodes_featureids", &[0; 3])
        .texts("nodes_modes", &format!("{mode} LEAF LEAF"))
        .floats("nodes_values", &[1.0, 0.0, 0.0])
        .ints("nodes_truenodeids", &[if_passed, 0, 0])
        .ints("nodes_falsenodeids", &[if_failed, 0, 0])
}

/// A regressor that gives 1 where its test is passed.
fn flagging(mode: &str, children: [i64; 2], leaf: i64, target: i64) -> Message {
    let tree = stump("Regressor", "y", mode, children).int("n_targets", 1).floats("target_weights", &[1.0]);
    tree.ints("target_treeids", &[0]).ints("target_nodeids", &[leaf]).ints("target_ids", &[target])
}

#[test]
fn each_test_of_a_tree_sends_ties_and_missing_values_its_own_way() {
    let x = [1.0_f32.next_down(), 1.0, 1.0_f32.next_up(), f32::NAN];
    let cases = [
        ("BRANCH_LEQ", [1.0, 1.0, 0.0, 0.0]),
        ("BRANCH_LT", [1.0, 0.0, 0.0, 0.0]),
        ("BRANCH_GTE", [0.0, 1.0, 1.0, 0.0]),
        ("BRANCH_GT", [0.0, 0.0, 1.0, 0.0]),
        ("BRANCH_EQ", [0.0, 1.0, 0.0, 0.0]),
        ("BRANCH_NEQ", [1.0, 0.0, 1.0, 1.0]),
    ];
    for (mode, mut flags) in cases {
        let tree = flagging(mode, [1, 2], 1, 0);
        check(18, only(tree.clone()), (&[4, 1], &x), (&[4, 1], &flags));
        flags[3] = 1.0;
        check(18, only(tree.ints("nodes_missing_value_tracks_true", &[1, 0, 0])), (&[4, 1], &x), (&[4, 1], &flags));
    }
}

#[test]
fn malformed_trees_are_refused_at_load() {
    let cases = [
        (flagging("BRANCH_LEQ", [1, 0], 1, 0), "has a cycle"),
        (flagging("BRANCH_LEQ", [1, 7], 1, 0), "tree 0 has no node with the id 7"),
        (flagging("BRANCH_LEQ", [1, 2], -1, 0), "tree 0 has no node with the id -1"),
        (flagging("BRANCH_LEQ", [1, 2], 1, 1), "for target 1, but there are only 1"),
        (flagging("BRANCH", [1, 2], 1, 0), "\"BRANCH\" is no mode"),
        (flagging("BRANCH_LEQ LEAF", [1, 2], 1, 0), "\"nodes_treeids\" has 3 entries, not 4"),
    ];
    for (tree, cause) in cases {
        let model = only(tree).input("x", FLOAT, &[-1, 1]).model(18);
        let message = Executor::from_bytes(model, Options::default()).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn trees_that_vote_for_both_of_two_classes_choose_the_higher() {
    let tree = stump("Classifier", "label scores", "BRANCH_LEQ", [1, 2]).ints("classlabels_int64s", &[5, 9]);
    let tree =
        tree.ints("class_treeids", &[0; 4]).ints("class_nodeids", &[1, 1, 2, 2]).ints("class_ids", &[0, 1, 0, 1]);
    let nodes = [tree.floats("class_weights", &[0.8, 0.2, 0.3, 0.7]), node("Cast", "label", "y").int("to", FLOAT)];
    check(18, graph(nodes, "y"), (&[2, 1], &[0.0, 2.0]), (&[2], &[5.0, 9.0]));
}

#[test]
fn the_transforms_of_an_ensemble_have_the_specifications_numbers() {
    let mut tree = node("ai.onnx.ml.TreeEnsemble", "x", "y").int("n_targets", 2).ints("leaf_targetids", &[0]);
    for name in ["tree_roots", "nodes_featureids", "nodes_truenodeids", "nodes_falsenodeids"] {
        tree = tree.ints(name, &[0]);
    }
    let tensors = [
        ("nodes_modes", ints("", &[1], &[0])),
        ("nodes_splits", floats("", &[1], &[0.0])),
        ("leaf_weights", floats("", &[1], &[3.0_f32.ln()])),
    ];
    for (name, tensor) in tensors {
        tree = tree.field(5, attribute(name, 4).field(5, tensor));
    }
    let tree = tree.ints("nodes_trueleafs", &[1]).ints("nodes_falseleafs", &[1]);
    for (transform, scores) in [(1, [0.75, 0.25]), (2, [0.75, 0.5])] {
        check(18, only(tree.clone().int("post_transform", transform)), (&[1, 1], &[0.0]), (&[1, 2], &scores));
    }
}

#[test]
fn pairs_that_agree_are_coupled_into_the_probabilities_that_they_came_from() {
    // With no weight on the decisions, each pair's probability is `1 / (1 + exp(b))`: here those of 4 : 2 : 2.
    let machine = node("ai.onnx.ml.SVMClassifier", "x", "label y").ints("classlabels_ints", &[0, 1, 2]);
    let machine = machine.ints("vectors_per_class", &[1; 3]).floats("support_vectors", &[1.0; 3]);
    let machine = machine.floats("coefficients", &[1.0; 6]).floats("rho", &[0.0; 3]).floats("prob_a", &[0.0; 3]);
    let model = only(machine.floats("prob_b", &[0.5_f32.ln(), 0.5_f32.ln(), 0.0])).input("x", FLOAT, &[1, 1]).model(18);
    let x = Tensor::new(&[1, 1], &[1.0_f32]).unwrap();
    let outputs = Executor::from_bytes(model, Options::default()).unwrap().run([("x", x.view())]).unwrap();
    let got = outputs["y"].as_slice::<f32>().unwrap();
    // The descent stops within LIBSVM's tolerance.
    assert!(got.iter().zip([0.5, 0.25, 0.25]).all(|(got, wanted)| (got - wanted).abs() < 0.005), "{got:?}");
}

#[test]
fn a_users_operation_takes_the_place_of_ours() {
    let regressor = node("ai.onnx.ml.SVMRegressor", "x", "y").floats("coefficients", &[2.0]).floats("rho", &[1.0]);
    check(18, only(regressor.clone()), (&[1, 1], &[3.0]), (&[1, 1], &[7.0]));

    let own = Definition::new("ai.onnx.ml.SVMRegressor", |_, _| Ok(vec![Type::fixed(DType::F32, &[])]));
    let own = own.evaluator(|_, _, results| {
        results[0].as_mut_slice::<f32>()?[0] = 42.0;
        Ok(())
    });
    let model = only(regressor).input("x", FLOAT, &[1, 1]).model(18);
    let executor = Executor::from_bytes(model, Options::default().operation(own)).unwrap();
    let x = Tensor::new(&[1, 1], &[3.0_f32]).unwrap();
    assert_eq!(executor.run([("x", x.view())]).unwrap()["y"].as_slice::<f32>().unwrap(), [42.0]);
}

#[test]
fn maps_go_in_and_come_out_as_values() {
    let executor = Executor::from_bytes(renaming(), Options::default()).unwrap();
    assert_eq!(executor.interface().input("x").unwrap().to_string(), "map from i64 to f32");
    assert_eq!(executor.interface().output("y").unwrap().to_string(), "sequence of maps from string to f32");
    let run = |keys: &[i64], values: &[f32]| {
        let keys = Tensor::new(&[keys.len()], keys).unwrap();
        let values = Tensor::new(&[values.len()], values).unwrap();
        executor.run_values([("x", Value::Map { keys, values })], RunOptions::default())
    };
    let outputs = run(&[7, 100, 3], &[1.0, 2.0, 4.0]).unwrap();
    let Value::Maps { keys, values } = &outputs["y"] else { panic!("{:?}", outputs["y"]) };
    assert!(keys.strings().unwrap().eq(["five", "seven", "three"]));
    assert_eq!((values.shape(), values.as_slice::<f32>().unwrap()), (&[1, 3][..], &[0.0, 1.0, 4.0][..]));

    assert!(run(&[7, 7], &[1.0, 2.0]).unwrap_err().to_string().contains("key 1 of input \"x\" repeats"));
    assert!(run(&[7], &[1.0, 2.0]).unwrap_err().to_string().contains("two vectors of one length"));
    let tensor = Tensor::new(&[1], &[1.0_f32]).unwrap();
    let message = executor.run_values([("x", tensor)], RunOptions::default()).unwrap_err().to_string();
    assert!(message.contains("is a tensor, but must be map from i64 to f32"), "{message}");
}
