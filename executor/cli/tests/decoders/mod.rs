//! Mixtures of experts, and the operators of decoders with convolutions.

use oarlock_executor::ir::Program;
use oarlock_executor::{Executor, Options, TensorView};

use super::models::*;
use super::{SQUARE, check, only};

const UINT8: i64 = 2;

/// With these scores, the first token's two experts have the shares 3/8 and 4/8, and the second token's 6/8 and 1/8.
fn router() -> Message {
    floats("scores", &[2, 3], &[1.0_f32, 3.0, 4.0, 6.0, 1.0, 1.0].map(f32::ln))
}

#[test]
fn a_token_gets_the_weighted_results_of_its_best_experts() {
    // The experts multiply a token by 1, 10 and 100, and then swap its elements. The last adds 8 to the first of those.
    let mixture = |normalizes| {
        let node = node("com.microsoft.MoE", "x scores first _ second bias", "y").text("activation_type", "identity");
        only(node.int("k", 2).int("normalize_routing_weights", normalizes))
            .initializer(router())
            .initializer(floats("first", &[3, 2, 2], &[1.0, 10.0, 100.0].map(|by| [by, 0.0, 0.0, by]).concat()))
            .initializer(floats("second", &[3, 2, 2], &[0.0, 1.0, 1.0, 0.0].repeat(3)))
            .initializer(floats("bias", &[3, 2], &[0.0, 0.0, 0.0, 0.0, 8.0, 0.0]))
    };
    let x: &[f32] = &[0.02, 0.04, 0.8, 0.0];
    let mixed = [53.75 * 0.04 + 4.0, 53.75 * 0.02, 0.0, 2.0 * 0.8];
    check(21, mixture(0), (&[1, 2, 2], x), (&[1, 2, 2], &mixed));
    check(21, mixture(1), (&[2, 2], x), (&[2, 2], &mixed.map(|y| y * 8.0 / 7.0)));
}

#[test]
fn quantised_experts_take_gates_and_linear_parts_in_turns() {
    let bytes = |name, shape: &[i64], content: &[u8]| tensor(name, UINT8, shape).field(9, content);
    let node = node("com.microsoft.QMoE", "x scores first first_scales _ second second_scales", "y");
    let node = node.text("activation_type", "swiglu").int("swiglu_fusion", 1).int("normalize_routing_weights", 1);
    // With no slope in the sigmoid, the activation is half of `gate * (linear + 1)`.
    let node = node.float("activation_alpha", 0.0).float("activation_beta", 1.0).float("swiglu_limit", 3.0);
    // The codes 8 and 9 mean 0 and 1. The gates are x[0] and x[1], and the linear parts x[1] and 0.
    let mixture = only(node)
        .initializer(router())
        .initializer(bytes("first", &[3, 4, 1], &[0x89, 0x98, 0x98, 0x88].repeat(3)))
        .initializer(floats("first_scales", &[3, 4], &[1.0; 12]))
        .initializer(bytes("second", &[3, 2, 1], &[0x89, 0x98].repeat(3)))
        .initializer(floats("second_scales", &[3, 2], &[1.0, 1.0, 0.0, 0.0, 2.0, -2.0]));
    check(21, mixture, SQUARE, (&[2, 2], &[3.0, -2.0, 6.0, 1.5]));
}

#[test]
fn a_choice_that_names_no_expert_is_an_error() {
    let text = "oarlock 2\ninput %choices: i64[1, 1]\n%x = constant f32[1, 1, 1] [2.0]\n\
        %y = matmul_experts %x, %x, %choices\noutput %y\nend";
    let executor = Executor::new(Program::parse(text).unwrap(), Options::default()).unwrap();
    let run = |choice: i64| executor.run([("choices", TensorView::new(&[1, 1], &[choice]).unwrap())]);
    for choice in [-1, 1] {
        assert!(run(choice).unwrap_err().to_string().contains("there is no expert"));
    }
    assert_eq!(run(0).unwrap()["y"].as_slice::<f32>().unwrap(), [4.0]);
}

#[test]
fn a_causal_convolution_continues_from_its_state() {
    let conv = node("com.microsoft.CausalConvWithState", "x taps _ past", "results present").int("ndim", 1);
    let both = graph([conv, node("Concat", "results present", "y").int("axis", 2)], "y")
        .initializer(floats("taps", &[1, 1, 3], &[1.0, 0.1, 0.01]))
        .initializer(floats("past", &[1, 1, 2], &[1.0, 2.0]));
    check(21, both.clone(), (&[1, 1, 1], &[3.0]), (&[1, 1, 3], &[1.23, 2.0, 3.0]));
    check(21, both, (&[1, 1, 3], &[3.0, 4.0, 5.0]), (&[1, 1, 5], &[1.23, 2.34, 3.45, 4.0, 5.0]));
}
