//! Files in each released version of the text form open, and give the same values.

use oarlock_executor::ir::{Constant, Program};
use oarlock_executor::{DType, Executor, Options, RunOptions, Scope, Tensor};

use crate::Gate;

/// The constant in the remark after each output.
fn remarks(text: &str) -> Vec<Constant> {
    let read = |line: &str| {
        let remark = line.split_once(" # ").unwrap().1;
        let program = Program::parse(&format!("oarlock 1\n%c = constant {remark}\noutput %c")).unwrap();
        program.constant(program.outputs()[0].value).unwrap().clone()
    };
    text.lines().filter(|line| line.starts_with("output ")).map(read).collect()
}

fn agree(got: &Tensor, want: &Constant) -> bool {
    (got.dtype(), got.shape()) == (want.dtype(), want.shape())
        && match got.dtype() {
            DType::F32 => (got.as_slice::<f32>().unwrap().iter().zip(want.to_vec::<f32>().unwrap()))
                .all(|(got, want)| (got - want).abs() <= 2e-6 * want.abs()),
            _ => Some(got.bytes()) == want.bytes(),
        }
}

#[test]
fn version_1_gives_its_values() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/version_1.oar");
    let expected = remarks(&std::fs::read_to_string(path).unwrap());
    for optimize in [false, true] {
        let options = Options::default().optimize(optimize).kernel("gate", Gate(|_: &_| Ok(())));
        let executor = Executor::load(path, options).unwrap();
        let scope = Scope::new();
        let no_inputs = std::iter::empty::<(&str, _)>();
        let outputs = executor.run_with(no_inputs, RunOptions::default().scope(&scope)).unwrap();
        assert_eq!(outputs.iter().len(), expected.len());
        let wrong = outputs.iter().zip(&expected).filter(|((_, got), want)| !agree(got, want));
        assert_eq!(Vec::from_iter(wrong.map(|((name, _), _)| name)), [""; 0]);
        assert_eq!(scope.get("state").unwrap().unwrap().as_slice::<f32>().unwrap(), [4.5, 7.5]);
    }
}
