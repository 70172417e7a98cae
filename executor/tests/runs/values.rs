//! A model's own values at the front door: sequences, optional values, the names of axes and metadata.

#[path = "../../../ir/import/tests/models/mod.rs"]
mod models;

use models::*;
use oarlock_executor::pipeline::{Partition, Pipeline, PipelineOptions};
use oarlock_executor::{Executor, Model, Options, Outputs, RunOptions, Tensor, TensorView, Value};

/// Appends `x` to `items`, and gives `maybe` back. The file lists `more` twice.
fn appending() -> Message {
    graph([node("SequenceInsert", "items x", "more"), node("Identity", "maybe", "again")], "more again more")
        .declared_input("items", sequence_of(tensor_type(FLOAT, "n")))
        .declared_input("x", tensor_type(FLOAT, "length"))
        .declared_input("maybe", optional(tensor_type(INT64, "2")))
        .model(18)
        .field(2, "a test")
}

fn vector(elements: &[f32]) -> Tensor {
    Tensor::new(&[elements.len()], elements).unwrap()
}

fn items(outputs: &Outputs<Value>) -> Vec<&[f32]> {
    outputs["more"].as_sequence().unwrap().iter().map(|item| item.as_slice().unwrap()).collect()
}

#[test]
fn a_model_declares_its_values_whole() {
    let executor = Executor::from_bytes(appending(), Options::default()).unwrap();
    let interface = executor.interface();
    let inputs: Vec<_> = interface.inputs().map(|input| format!("{}: {input}", input.name)).collect();
    assert_eq!(inputs, ["items: sequence of f32[n]", "x: f32[length]", "maybe: optional i64[2]"]);
    assert!(interface.outputs().map(|output| &output.name).eq(["more", "again"]));
    assert_eq!(interface.output_order(), [0, 1, 0]);
    assert_eq!(interface.metadata().producer, "a test");
    assert!(interface.output_position("less").unwrap_err().to_string().contains("gives: more, again"));
}

#[test]
fn executors_and_pipelines_take_and_give_values() {
    let model = Model::from_bytes(appending(), &Options::default()).unwrap();
    let executor = Executor::from_model(model.clone(), Options::default()).unwrap();
    let no_sample: [(&str, TensorView); 0] = [];
    let pipeline = Pipeline::new(Partition::from_model(model, PipelineOptions::default(), no_sample).unwrap()).unwrap();

    let mut inputs = vec![("items", Value::from(vec![vector(&[1.0, 2.0]), vector(&[])])), ("x", vector(&[3.0]).into())];
    let outputs = executor.run_values(inputs.clone(), RunOptions::default()).unwrap();
    assert_eq!(items(&outputs), [&[1.0, 2.0][..], &[], &[3.0]]);
    assert!(outputs["again"].is_absent());

    inputs[0].1 = Value::Sequence(Vec::new());
    inputs.push(("maybe", Tensor::new(&[2], &[7_i64, 8]).unwrap().into()));
    let outputs = pipeline.run_values(inputs, RunOptions::default()).unwrap();
    assert_eq!(items(&outputs), [[3.0]]);
    assert_eq!(outputs["again"].as_tensor().unwrap().as_slice::<i64>().unwrap(), [7, 8]);
}

#[test]
fn a_value_of_the_wrong_kind_is_named() {
    let executor = Executor::from_bytes(appending(), Options::default()).unwrap();
    let tensor = || Value::from(vector(&[1.0]));
    let sequence = || Value::from(vec![vector(&[1.0])]);
    let integers = Value::from(vec![Tensor::new(&[1], &[1_i64]).unwrap()]);
    for (items, x, message) in [
        (tensor(), tensor(), "\"items\" is a tensor, but must be sequence of f32[n]"),
        (sequence(), sequence(), "\"x\" is a sequence, but must be f32[length]"),
        (Value::Absent, tensor(), "\"items\" is missing"),
        (integers, tensor(), "item 0 of input \"items\" is i64[1]"),
    ] {
        let error = executor.run_values([("items", items), ("x", x)], RunOptions::default()).unwrap_err();
        assert!(error.to_string().contains(message), "{error}");
    }
}
