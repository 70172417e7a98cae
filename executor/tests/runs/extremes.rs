//! Valid programs at the edges: each gives its right value or an error, quickly.

use oarlock_executor::ir::Program;
use oarlock_executor::{Error, ErrorKind, Executor, Options, RunOptions, Tensor};

use crate::{compile, floats, ramp, y};

/// Runs a program on `x`, optimised and not, within 1 MiB.
fn both_ways(text: &str, x: &Tensor) -> [Result<Vec<f32>, Error>; 2] {
    [true, false].map(|optimize| {
        let program = Program::parse(&format!("oarlock 1\n{text}\noutput %y")).unwrap();
        let executor = Executor::new(program, Options::default().optimize(optimize).memory_limit(1 << 20))?;
        Ok(y(&executor.run([("x", x.view())])?))
    })
}

fn assert_gives(text: &str, x: &Tensor, wanted: &[f32]) {
    both_ways(text, x).into_iter().for_each(|outcome| assert_eq!(outcome.unwrap(), wanted));
}

fn assert_refused(text: &str, x: &Tensor, kind: ErrorKind) {
    both_ways(text, x).into_iter().for_each(|outcome| assert_eq!(outcome.unwrap_err().kind(), kind));
}

#[test]
fn absurd_depths_and_windows_are_refused_without_being_walked() {
    let expanded = |shape: &str, op: &str| {
        format!("input %x: f32[1]\n%shape = constant {shape}\n%a = expand %x, %shape\n%y = {op}")
    };
    assert_refused(&expanded("i64[1] [1125899906842624]", "matmul %a, %a"), &floats(&[1.0]), ErrorKind::Memory);
    assert_refused(
        &expanded("i64[4] [1, 1, 1000000, 1000000]", "conv %a, %a strides=[1, 1]"),
        &floats(&[1.0]),
        ErrorKind::Memory,
    );
}

#[test]
fn a_huge_dilation_needs_no_more_memory_than_its_taps() {
    let text = "input %x: f32[1, 1, 2, 2]\n%w = constant f32[1, 1, 3, 3] [1, 1, 1, 1, 8, 1, 1, 1, 1]
                %y = conv %x, %w strides=[1, 1] dilations=[100000, 100000] padding=same_upper";
    assert_gives(text, &ramp(&[1, 1, 2, 2]), &[0.0, 1.0, 2.0, 3.0]);
}

#[test]
fn doubling_a_constant_or_a_shape_meets_the_memory_limit() {
    let doublings: String =
        (0..40).map(|step| format!("%v{} = concat %v{step}, %v{step} axis=0\n", step + 1)).collect();
    for start in ["constant i64[1] [1]", "shape %x"] {
        assert_refused(
            &format!("input %x: f32[*]\n%v0 = {start}\n{doublings}%y = cast %v40 to=f32"),
            &floats(&[1.0]),
            ErrorKind::Memory,
        );
    }
}

#[test]
fn a_branch_that_cannot_run_is_an_error_only_when_it_is_taken() {
    let text = "input %x: f32[]\n%go = cast %x to=bool\n%pair = constant f32[2] [7, 8]
                %y = if %go {\n%t = transpose %pair permutation=[]\nyield %t\n} else {\nyield %x\n}";
    assert_gives(text, &Tensor::new(&[], &[0.0_f32]).unwrap(), &[0.0]);
    assert_refused(text, &Tensor::new(&[], &[1.0_f32]).unwrap(), ErrorKind::Instruction);
}

#[test]
fn the_largest_unsigned_index_is_not_minus_one() {
    let text = "input %x: f32[?]\n%s = shape %x\n%i = constant u64[] 18446744073709551615\n%n = gather %s, %i axis=0\n%y = cast %n to=f32";
    assert_refused(text, &floats(&[1.0]), ErrorKind::Instruction);
}

#[test]
fn scales_that_prevent_an_overflow_stay_before_the_product() {
    let text = "input %x: f32[1, 1]\n%tiny = constant f32[] 1e-10\n%q = mul %x, %tiny\n%s = matmul %q, %q
                %p = softmax %s axis=-1\n%y = matmul %p, %x";
    assert_gives(text, &Tensor::new(&[1, 1], &[1e20_f32]).unwrap(), &[1e20]);
}

#[test]
fn watching_a_run_does_not_change_its_bits() {
    let text = "input %q: f32[1, 37]\ninput %k: f32[29, 37]\n%s = sin %k\n%t = transpose %s\n%y = attention %q, %t, %s scale=0.3\noutput %y";
    let executor = compile(text, Options::default());
    let q = ramp(&[1, 37]);
    let k = ramp(&[29, 37]);
    let run = |check| {
        y(&executor.run_with([("q", q.view()), ("k", k.view())], RunOptions::default().check_finite(check)).unwrap())
    };
    assert_eq!(run(false), run(true));
}
