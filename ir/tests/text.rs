//! The text form prints and parses back to the same program, and says where a text is wrong.

use std::fs;
use std::path::Path;

use oarlock_ir::{BinaryOp, Builder, Constant, DType, Error, Formula, Op, Program, Source, Term, Type, UnaryOp};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};

const EVERY_OPERATION: &str = include_str!("data/every_operation.oar");

fn reprint(text: &str) -> String {
    Program::parse(text).unwrap_or_else(|error| panic!("{error}")).to_string()
}

fn program_of(constants: &[Constant]) -> Program {
    let mut builder = Builder::new();
    for (position, constant) in constants.iter().enumerate() {
        let value = builder.constant(constant.clone());
        builder.output(position.to_string(), value);
    }
    builder.finish().unwrap()
}

fn constants(program: &Program) -> Vec<&Constant> {
    program.outputs().iter().map(|output| program.constant(output.value).unwrap()).collect()
}

fn ramp(first: i32, count: i32) -> Constant {
    Constant::vector(&Vec::from_iter(first..first + count))
}

fn file_names(folder: &Path) -> Vec<String> {
    let mut names: Vec<_> =
        fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

#[test]
fn every_operation_prints_as_it_was_written() {
    assert_eq!(reprint(EVERY_OPERATION), EVERY_OPERATION);
}

#[test]
fn the_documented_programs_parse() {
    let page = include_str!("../../docs/text-form.md");
    let programs: Vec<_> = page.split("```oar\n").skip(1).filter_map(|rest| rest.split("```").next()).collect();
    assert!(!programs.is_empty());
    programs.into_iter().for_each(|text| drop(reprint(text)));
}

#[test]
fn the_way_a_file_was_typed_or_saved_does_not_matter() {
    let variants = [
        format!("\u{feff}{EVERY_OPERATION}"),
        EVERY_OPERATION.replace('\n', "\r\n"),
        EVERY_OPERATION.replace('\n', " # a remark\r"),
        EVERY_OPERATION.replace(" = ", "\t=\u{a0}"),
        format!("\n# title\n{}", EVERY_OPERATION.replace('\n', " # a \"remark\n\n \n")),
        EVERY_OPERATION.replace("[2, 0, 1]", "[\n 2, # rows\n 0, 1,\n]"),
        EVERY_OPERATION.trim_end().into(),
    ];
    variants.iter().for_each(|text| assert_eq!(reprint(text), EVERY_OPERATION));
}

#[test]
fn types_and_public_names_may_be_left_out() {
    let short = "oarlock 1\ninput %x: f32[2]\n%half = constant f32[] .5\n%y: f32[?] = mul %x, %half\noutput %y";
    let full = "input %0 \"x\": f32[2]\n%1 = constant f32[] 0.5\n%2: f32[2] = mul %0, %1\noutput %2 \"y\"";
    assert_eq!(reprint(short), format!("oarlock 2\n{full}\nend\n"));
}

#[test]
fn an_error_shows_its_line_and_column() {
    let error = Program::parse("oarlock 1\r\ninput %é: f32[2]\r\n\t%y = add %é, %z\r\n").unwrap_err();
    assert_eq!(error.to_string(), "line 3, column 15: %z is not defined here\n   %y = add %é, %z\n                ^");
}

#[test]
fn errors_name_the_cause() {
    let cases = [
        ("%y = frobnicate %x", 6, "expected an operation, but found `frobnicate`"),
        ("%y: f32[3] = neg %x", 1, "%y is written as f32[3], but is f32[2]"),
        ("%y: i64[2] = neg %x", 1, "%y is written as i64[2], but is f32[2]"),
        ("%x = neg %x", 1, "%x is defined twice"),
        ("%y, %z = neg %x", 10, "neg has 1 results here, not 2"),
        ("%y = add %x", 6, "add cannot take 1 operands"),
        ("%y = neg x", 10, "expected an operand such as `%x`"),
        ("%y = softmax %x", 6, "softmax needs the attribute `axis`"),
        ("%y = softmax %x axes=0", 17, "softmax has no attribute `axes`; it has axis, log"),
        ("%y = softmax %x axis=0 axis=0", 24, "`axis` is given twice"),
        ("%y = softmax %x axis=1", 6, "axis 1 is out of range for rank 1"),
        ("%y = transpose %x permutation=[0", 31, "this bracket is never closed"),
        ("%y = reduce %x reduction=all", 26, "expected one of sum, mean, product, min, max"),
        ("%y = constant u8[2] [1, 256]", 25, "expected a u8, but found `256`"),
        ("%y = constant f32[] 1e39", 21, "expected an f32"),
        ("%y = constant f32[] 0x10", 21, "expected an f32"),
        ("%y = constant f32[2] [1,5, 2,5]", 22, "f32[2] has 2 elements, not 4"),
        ("%y = constant f32[4294967296, 4294967296] []", 15, "needs more memory"),
        ("%y = constant f32[100] at 0", 15, "no `weights` line"),
        ("%y = formula %x (add($0))", 21, "expected 2 arguments, not 1"),
        ("%y = formula %x (less($0, 1))", 17, "a formula reads each"),
        ("input %y \"x\": f32[]", 7, "two inputs are named \"x\""),
        ("input %y: f32[2] = f32[] 1", 7, "its default is f32[]"),
        ("output %x \"open", 11, "does not end on its line"),
        ("output %x \"C:\\data\"", 14, "unknown escape"),
        ("output %x %x", 11, "expected the end of the line"),
    ];
    for (text, place, cause) in cases {
        match Program::parse(&format!("oarlock 1\ninput %x: f32[2]\n{text}\n")) {
            Err(Error::Parse { line: 3, column, message, .. }) if column == place && message.contains(cause) => {}
            other => panic!("{text}: {:?}", other.err()),
        }
    }
}

#[test]
fn each_version_has_its_own_operations_and_ending() {
    let transform = "input %x: f32[4, 1]\ninput %n: i64[]\n%y = fourier %x, %n, %n";
    reprint(&format!("oarlock 2\n{transform}\nend # of the program\n\n# a remark"));
    let cases = [
        (format!("oarlock 1\n{transform}"), "version 1 of the format has no fourier: start with `oarlock 2`"),
        (format!("oarlock 2\n{transform}"), "expected `end`"),
        (format!("oarlock 2\n{transform}\nend\noutput %y"), "expected nothing after `end`"),
        ("oarlock 1\nend".into(), "has no `end` line: start with `oarlock 2`"),
        ("oarlock 3\nend".into(), "upgrade Oarlock"),
        (String::new(), "expected `oarlock 2`"),
    ];
    for (text, cause) in cases {
        let message = Program::parse(&text).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn a_file_that_is_cut_off_anywhere_is_called_truncated() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let text = "oarlock 2\ninput %x \"é\": bool[]\n%y = if %x {\n%end = constant i8[2] [\n1,\n2]\nyield %end\n} else {\n\
                %z = constant i8[2] [3, 4]\nyield %z\n}\noutput %y\noutput %x\nend";
    fs::write(&file, text).unwrap();
    assert_eq!(Program::open(&file).unwrap().outputs().len(), 2);
    for length in 0..text.len() {
        fs::write(&file, &text.as_bytes()[..length]).unwrap();
        let message = Program::open(&file).unwrap_err().to_string();
        assert!(message.contains("may be truncated"), "{length}: {message}");
    }
    fs::write(&file, text.replace("%z = constant", "%z = constants")).unwrap();
    assert!(!Program::open(&file).unwrap_err().to_string().contains("truncated"));
}

#[test]
fn a_name_ends_with_its_region() {
    let branch = "{\n%t = not %c\nyield %t\n}";
    let text = format!("oarlock 1\ninput %c: bool[]\n%y = if %c {branch} else {branch}\n");
    reprint(&text);
    assert!(Program::parse(&format!("{text}output %t")).unwrap_err().to_string().contains("%t is not defined here"));
}

#[test]
fn depth_is_limited_and_length_is_not() {
    let refused = |body: String| Program::parse(&format!("oarlock 1\ninput %x: bool[]\n{body}")).unwrap_err();
    assert!(refused("if %x {\n".repeat(100_000)).to_string().contains("nest more than 64 deep"));
    let message = refused(format!("%y = formula %x ({}", "neg(".repeat(100_000))).to_string();
    assert!(message.contains("at most 24 terms") && message.len() < 500, "{message}");

    let chain: String = (0..50_000).map(|step| format!("%{}: f32[] = neg %{step}\n", step + 1)).collect();
    let text = format!("oarlock 2\ninput %0 \"x\": f32[]\n{chain}end\n");
    assert!(reprint(&text) == text);
}

#[test]
fn large_constants_go_to_one_lazy_weights_file() {
    let folder = tempfile::tempdir().unwrap();
    let table = ramp(0, 300_001);
    let path = folder.path().join("model.oar");
    let program = program_of(&[table.clone(), ramp(7, 65), table]);
    program.save(&path).unwrap();
    let opened = Program::open(&path).unwrap();
    assert_eq!(opened.to_string(), program.to_string());
    assert!(constants(&opened)[0].bytes().is_none() && constants(&opened)[0] == constants(&opened)[2]);
    for (read, written) in constants(&opened).into_iter().zip(constants(&program)) {
        assert!(read.to_vec::<i32>().unwrap() == written.to_vec::<i32>().unwrap());
    }
    let weights = folder.path().join(&file_names(folder.path())[1]);
    assert_eq!(fs::metadata(&weights).unwrap().len(), 1_200_064 + 65 * 4);

    fs::write(&weights, [0; 100]).unwrap();
    assert!(Program::open(&path).unwrap_err().to_string().contains("has only 100"));
    assert!(opened.to_string().contains("constant i32[300001] at 0"));
}

#[test]
fn saving_over_the_opened_file_is_safe_and_a_failed_save_changes_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.oar");
    program_of(&[ramp(0, 1000), ramp(5, 1000)]).save(&path).unwrap();
    let opened = Program::open(&path).unwrap();
    opened.save(&path).unwrap();
    program_of(&[constants(&opened)[1].clone()]).save(&path).unwrap();
    let first = |program: &Program| constants(program)[0].to_vec::<i32>().unwrap()[0];
    assert_eq!((first(&opened), first(&Program::open(&path).unwrap())), (0, 5));
    let names = file_names(folder.path());
    assert_eq!(names.len(), 2, "{names:?}");

    let other = tempfile::tempdir().unwrap();
    opened.save(other.path().join("other.oar")).unwrap();
    let unreadable = Program::open(other.path().join("other.oar")).unwrap();
    fs::write(other.path().join(&file_names(other.path())[1]), []).unwrap();
    unreadable.save(&path).unwrap_err();
    assert_eq!((file_names(folder.path()), first(&Program::open(&path).unwrap())), (names, 5));
}

#[test]
#[cfg(target_os = "linux")]
fn a_save_has_no_draft_that_a_kill_could_leave() {
    let folder = tempfile::tempdir().unwrap();
    let program = program_of(&[ramp(0, 4 << 20)]);
    std::thread::scope(|threads| {
        let saving = threads.spawn(|| program.save(folder.path().join("model.oar")).unwrap());
        while !saving.is_finished() {
            for entry in fs::read_dir(folder.path()).unwrap() {
                let Ok(length) = entry.unwrap().metadata().map(|metadata| metadata.len()) else { continue };
                assert!(length == 16 << 20 || (50..200).contains(&length), "a file is in sight with {length} bytes");
            }
        }
    });
}

#[test]
fn a_file_of_version_1_that_ends_before_its_outputs_is_refused() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "oarlock 1\ninput %x: f32[2]\n").unwrap();
    assert!(Program::open(&file).unwrap_err().to_string().contains("expected an `output` line"));
    let start = "oarlock 1\ninput %x: f32[2]\n%y = add %x, %x\noutput";
    for length in 0..=start.len() {
        fs::write(&file, &start[..length]).unwrap();
        assert!(Program::open(&file).unwrap_err().to_string().contains("may be truncated"), "{length}");
    }
}

#[test]
fn weights_come_only_from_the_same_folder() {
    let root = tempfile::tempdir().unwrap();
    let folder = root.path().join("model");
    let outside = root.path().join("outside");
    fs::create_dir_all(folder.join("inner")).unwrap();
    fs::write(&outside, [1]).unwrap();
    fs::write(folder.join("beside"), [1]).unwrap();
    let open = |name: &str| {
        fs::write(folder.join("model.oar"), format!("oarlock 1\nweights {name:?}\n%x = constant u8[] at 0\noutput %x"))
            .unwrap();
        Program::open(folder.join("model.oar"))
    };
    open("beside").unwrap();
    let mut names = vec!["../outside", outside.to_str().unwrap(), "inner", "..", ""];
    #[cfg(unix)]
    names.extend(std::os::unix::fs::symlink(&outside, folder.join("link")).map(|()| "link"));
    for name in names {
        assert!(open(name).unwrap_err().to_string().contains("own folder"), "{name}");
    }
}

/// What a formula computes, as a tree.
fn tree(terms: &[Term], position: usize) -> String {
    match terms[position] {
        Term::Unary(op, x) => format!("{op:?}({})", tree(terms, x)),
        Term::Binary(op, a, b) => format!("{op:?}({}, {})", tree(terms, a), tree(terms, b)),
        leaf => format!("{leaf:?}"),
    }
}

proptest! {
    #[test]
    fn elements_keep_their_bits(dtype in select(DType::ALL), bytes in vec(prop_oneof![0..=255_u8, 0x7f..=0x7f_u8, 0xfc..=0xff_u8], 96)) {
        let constant = Constant::from_bytes(dtype, &[96 / dtype.size()], &bytes).unwrap();
        let parsed = Program::parse(&format!("{:#}", program_of(std::slice::from_ref(&constant)))).unwrap();
        prop_assert_eq!(constants(&parsed)[0].bytes(), constant.bytes());
    }

    #[test]
    fn any_name_survives(characters in vec(any::<char>(), 0..8)) {
        let name = String::from_iter(characters);
        let mut builder = Builder::new();
        let x = builder.input(&name, Type::unranked(DType::F32));
        builder.set_sources([Source::new(&name, &name)]);
        let y = builder.unary(UnaryOp::Neg, x).unwrap();
        builder.output(&name, y);
        let parsed = Program::parse(&builder.finish().unwrap().to_string()).unwrap();
        prop_assert_eq!([&parsed.inputs()[0].name, &parsed.outputs()[0].name], [&name, &name]);
        prop_assert_eq!(parsed.instructions().next().unwrap().sources(), [Source::new(&name, &name)]);
    }

    #[test]
    fn any_formula_survives(steps in vec((0..5, any::<[Index; 2]>()), 0..Formula::MAX_TERMS)) {
        let step = |(before, (kind, [a, b])): (usize, &(i32, [Index; 2]))| match kind {
            0 => Term::Input(a.index(2)),
            1 => Term::Number(a.index(2) as f32),
            2 => Term::Unary(UnaryOp::Exp, a.index(before + 1)),
            _ => Term::Binary(BinaryOp::Sub, a.index(before + 1), b.index(before + 1)),
        };
        let terms = [Term::Input(0)].into_iter().chain(steps.iter().enumerate().map(step)).collect();
        let formula = Formula::new(terms).unwrap();
        let mut builder = Builder::new();
        let x = builder.input("x", Type::unranked(DType::F32));
        builder.apply(Op::Formula(formula.clone()), &vec![x; formula.inputs()]).unwrap();
        let text = builder.finish().unwrap().to_string();
        let parsed = Program::parse(&text).unwrap();
        prop_assert_eq!(parsed.to_string(), text);
        let Op::Formula(read) = parsed.instructions().next().unwrap().op() else { panic!("not a formula") };
        prop_assert_eq!(tree(read.terms(), read.terms().len() - 1), tree(formula.terms(), steps.len()));
    }

    #[test]
    fn a_damaged_text_is_refused_or_is_a_program(edits in vec(any::<[Index; 2]>(), 1..3)) {
        let mut pieces: Vec<_> = EVERY_OPERATION.split_inclusive(|next: char| !next.is_alphanumeric()).collect();
        let extremes = ["", "-9223372036854775808 ", "18446744073709551615,", "1073741824,", "0,", "\\", "é"];
        for [place, other] in edits {
            let place = place.index(pieces.len());
            let spare = *other.get(&pieces);
            pieces[place] = extremes.get(other.index(1000) % 14).copied().unwrap_or(spare);
        }
        if let Ok(program) = Program::parse(&pieces.concat()) {
            prop_assert_eq!(reprint(&program.to_string()), program.to_string());
        }
    }
}
