//! Checks the table against `ort-sys`, which declares the real one.

use std::fs;

use super::slots::{API, DECLARED};

/// A slot of our list, and what `ort-sys` says of the field that has its name.
pub struct Declared {
    pub name: &'static str,
    /// What the list fills it with.
    pub filling: &'static str,
    pub offset: usize,
    /// Gives the field's type, such as `fn(*const OrtEnv) -> OrtStatusPtr`.
    pub signature: fn() -> &'static str,
}

pub fn type_of_field<F>(_: fn(&ort_sys::OrtApi) -> &F) -> &'static str {
    std::any::type_name::<F>()
}

/// How many parameters a function has, and what follows them.
fn parts_of(signature: &str) -> (usize, &str) {
    let (_, rest) = signature.split_once('(').unwrap();
    let mut depth = 0;
    let mut commas = 0;
    for (position, character) in rest.char_indices() {
        match character {
            ')' if depth == 0 => {
                let parameters = rest[..position].trim();
                let has_last = !parameters.is_empty() && !parameters.ends_with(',');
                return (commas + usize::from(has_last), rest[position + 1..].trim());
            }
            '(' => depth += 1,
            ')' => depth -= 1,
            ',' if depth == 0 => commas += 1,
            _ => {}
        }
    }
    panic!("the parameters of {signature} do not end");
}

#[test]
fn each_slot_is_where_the_real_table_has_it() {
    for (position, slot) in DECLARED.iter().enumerate() {
        assert_eq!(slot.offset, position * size_of::<usize>(), "{}", slot.name);
    }
    assert_eq!(size_of_val(&API.known), size_of::<ort_sys::OrtApi>());
}

#[test]
fn each_function_has_the_real_ones_parameters_and_kind_of_result() {
    for Declared { name, filling, signature, .. } in DECLARED {
        let (parameters, result) = parts_of(signature());
        let has_status = result.ends_with("OrtStatusPtr");
        match *filling {
            "accept" => assert!(has_status && parameters > 0, "{name}"),
            "refuse" => assert!(has_status, "{name}"),
            "nothing" => assert!(!has_status, "{name}"),
            "release" => assert_eq!((parameters, result), (1, ""), "{name}"),
            module => {
                let file = if module == "table" { "table/mod" } else { module };
                let source = fs::read_to_string(format!("{}/src/{file}.rs", env!("CARGO_MANIFEST_DIR"))).unwrap();
                let (own_parameters, own_result) = parts_of(&source[source.find(&format!("fn {name}(")).unwrap()..]);
                assert_eq!(own_parameters, parameters, "{name}");
                assert_eq!(own_result.starts_with("-> Outcome"), has_status, "{name}");
                assert_eq!(own_result.starts_with('{'), result.is_empty(), "{name}");
            }
        }
    }
}
