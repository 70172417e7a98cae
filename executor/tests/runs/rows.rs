//! The proof that rows are independent: what it lets through, and what it refuses.

use oarlock_executor::ir::{Custom, Program};
use oarlock_executor::pipeline::{Partition, Pipeline, PipelineOptions};
use oarlock_executor::{Error, ErrorKind, Executor, Options, Tensor};

use crate::Gate;

/// `x` has 5 rows of `[3, 4]`, and `%rows` is their number.
const START: &str = "oarlock 2
    input %x: f32[?, 3, 4]
    %0 = constant i64[1] [0]
    %1 = constant i64[1] [1]
    %2 = constant i64[1] [2]
    %4 = constant i64[1] [4]
    %all = constant i64[1] [-1]
    %zero = constant i64[] 0
    %one = constant i64[] 1
    %yes = constant bool[] true
    %shape = shape %x
    %rows = slice %shape, %0, %1
    %count = squeeze %rows
";

/// The operands of an LSTM of one unit, which takes 3 steps for each row of `x`.
const LSTM: &str = "%sines = sin %x; %steps = transpose %sines permutation=[1, 0, 2]; %inputs = unsqueeze %steps, %2
    %w = constant f32[1, 4, 1] [1, 2, 3, 4]; %b = constant f32[1, 4] [1, 0, 1, 0]
    %half = constant f32[] 0.5; %state_shape = concat %1, %rows, %1 axis=0; %h = expand %half, %state_shape
    %first = gather %x, %zero axis=1; %lengths = arg_reduce %first axis=1";

/// Statements are joined by `;`, and one that ends in `!` comes from the node "culprit".
fn split(body: &str, micro_batches: usize) -> Result<(), Error> {
    let text = format!("{START}{}\noutput %y\nend", body.replace(';', "\n").replace('!', r#" @"culprit"(Node)"#));
    let program = Program::parse(&text).unwrap_or_else(|error| panic!("{body}: {error}"));
    let x = Tensor::new(&[5, 3, 4], &Vec::from_iter((0..60).map(|index| (index * 37 % 61) as f32))).unwrap();
    let options = Options::default().threads(1).kernel("gate", Gate(|_: &Custom| Ok(())));
    let wanted = Executor::new(program.clone(), options.clone()).unwrap().run([("x", x.view())]).unwrap();
    let partition =
        Partition::new(program, PipelineOptions::new(options).micro_batches(micro_batches), [("x", x.view())])?;
    let got = Pipeline::new(partition).unwrap().run([("x", x.view())]).unwrap();
    assert_eq!((got["y"].shape(), got["y"].bytes()), (wanted["y"].shape(), wanted["y"].bytes()), "{body}");
    Ok(())
}

#[test]
fn rows_are_followed_through_reshapes_sizes_and_control_flow() {
    for body in [
        "%y = reshape %x, %all",
        "%t = transpose %x permutation=[1, 0, 2]; %y = reshape %t, %all",
        "%t = transpose %x permutation=[1, 0, 2]; %f = flatten %t axis=2; %y = reduce %f, %1 reduction=max",
        "%f = flatten %x axis=2; %s = concat %rows, %2, %all axis=0; %r = reshape %f, %s; %y = cum_sum %r, %one",
        "%c = constant f32[1, 1, 4] [1, 2, 3, 4]; %s = concat %rows, %1, %1 axis=0; %e = expand %c, %s; %y = concat %e, %x axis=1",
        "%c = constant f32[2] [1, 2]; %y = tile %c, %rows",
        "%r = concat %2, %1, %1 axis=0; %y = tile %x, %r",
        "%y = slice %x, %0, %rows, %0",
        "%s = concat %rows, %2, %2 axis=0; %y = resize %x, %s interpolation=nearest",
        "%t = transpose %x permutation=[0, 2, 1]; %y = matmul %x, %t",
        "%v = constant f32[3] [1, 2, 3]; %y = matmul %v, %x",
        "%i = arg_reduce %x axis=2 keep_axis=true; %y = gather_elements %x, %i axis=2",
        "%i = arg_reduce %x axis=2 keep_axis=true; %y = gather_nd %x, %i batch_axes=2",
        "%i = arg_reduce %x axis=2 keep_axis=true; %u = cast %i to=f32; %y = scatter_elements %x, %i, %u axis=2",
        "%i = arg_reduce %x axis=2; %p = reduce %i, %1 reduction=min; %y = append %x, %x, %p, %4 axis=1 ends=true",
        "%i = arg_reduce %x axis=2; %t = constant f32[4] [5, 6, 7, 8]; %y = gather %t, %i axis=0",
        "%s = unsqueeze %x, %all; %y = fourier %s, %2, %4 one_sided=true",
        "%f = flatten %x axis=1; %s = unsqueeze %f, %all; %y = short_time_fourier %s, %2, %4",
        "%f = flatten %x axis=1; %s = sin %f; %g = unsqueeze %s, %all; %y = grid_sample %x, %g interpolation=linear",
        "%y = fold %x, %4, %1 strides=[1]",
        "%k = transpose %x permutation=[0, 2, 1]; %s = constant i64[3, 2] [0, 1, 0, 2, 1, 3]; %y = span_attention %x, %k, %x, %s",
        &format!("{LSTM}; %y, %state, %memory = recurrent %inputs, %w, %b, %h, %h cell=lstm direction=backward"),
        &format!("{LSTM}; %all_states, %state, %y = recurrent %inputs, %w, %b, %h, %h, %lengths cell=lstm"),
        "%y = slice %shape, %1, %4",
        "%m = softmax %x axis=0; %s = shape %m; %y = reshape %x, %s",
        "%w = gather %shape, %one axis=0; %c = less %one, %w; %y = if %c {; %a = neg %x; yield %a; } else {; %b = softmax %x axis=0; yield %b; }",
        "%n = gather %shape, %one axis=0; %h = gather %x, %zero axis=1;
         %last, %y = loop %n, %yes, %h (%t: i64[], %go: bool[], %sum: f32[?, 4]) {;
           %step = gather %x, %t axis=1; %next = add %sum, %step; yield %go, %next, %next; }",
    ] {
        for micro_batches in [2, 3, 5, 9] {
            split(body, micro_batches).unwrap_or_else(|error| panic!("{body}: {error}"));
        }
    }
}

#[test]
fn what_mixes_rows_or_has_no_rule_is_refused_by_its_name() {
    for (body, reason) in [
        ("%y = softmax %x axis=0!", "along the batch axis"),
        ("%m = reduce %x, %0 reduction=mean!; %y = sub %x, %m", "along the batch axis"),
        ("%y = cum_sum %x, %zero!", "along the batch axis"),
        ("%s = unsqueeze %x, %all; %y = fourier %s, %0, %4!", "along the batch axis"),
        ("%y = normalize %x axis=0 epsilon=0.1!", "along the batch axis"),
        ("%f = flatten %x axis=2; %y = softmax %f axis=0!", "along the batch axis"),
        ("%s = concat %4, %all axis=0; %y = reshape %x, %s!", "between rows"),
        ("%e = constant i64[1] [-99]; %y = slice %x, %all, %e, %0, %all!", "along the batch axis"),
        ("%f = flatten %x axis=1; %t = transpose %f; %y = matmul %f, %t!", "one row with another"),
        ("%f = flatten %x axis=1; %t = transpose %f; %y = matmul %t, %f!", "one row with another"),
        (
            "%t = transpose %x permutation=[1, 0, 2]; %a = reshape %t, %all; %b = reshape %x, %all; %y = add %a, %b!",
            "one row with another",
        ),
        ("%y, %scale, %point = dynamic_quantize %x!", "scale from the whole batch"),
        (
            "%inputs = unsqueeze %x, %2; %w = constant f32[1, 4, 1] [1, 2, 3, 4]; %b = constant f32[1, 4] [1, 0, 1, 0];
          %h = constant f32[1, 3, 1] [0, 0, 0]; %y, %state, %memory = recurrent %inputs, %w, %b, %h, %h cell=lstm!",
            "along the batch axis",
        ),
        ("%n = cast %count to=f32; %y = div %x, %n!", "number of rows"),
        ("%r = range %zero, %count, %one; %f = cast %r to=f32; %t = transpose %x; %y = add %t, %f!", "number of rows"),
        ("%f = flatten %x axis=1; %e = add %rows, %1; %y = slice %f, %rows, %e, %1!", "number of rows"),
        ("%y = random %shape distribution=uniform!", "number of rows"),
        ("%y = pool %x kind=arg_max taps=[2]!", "where a row lies"),
        ("%t = constant f32[5, 3, 1] [1, 2, 3, 4, 5, 6, 7, 8, 9, 1, 2, 3, 4, 5, 6]; %y = add %x, %t!", "does not fit"),
        (
            "%t = constant f32[5, 1] [1, 2, 3, 4, 5]; %s = concat %rows, %1 axis=0; %m = reduce %x, %2 reduction=max;
          %a = arg_reduce %m axis=1 keep_axis=true; %i = mul %a, %zero; %y = gather_elements %t, %i axis=1!",
            "where a row lies",
        ),
        (r#"%y = custom %x name="gate" results=[f32[?, 3, 4]]!"#, "nothing is known"),
        (r#"%z = custom %x name="gate" results=[f32[?, 3, 4]] writes=["log"]!; %y = neg %x"#, "has an effect"),
        (r#"%z = custom %x name="gate" results=[f32[?, 3, 4]] effects=[ordered]!; %y = neg %x"#, "has an effect"),
        ("%c = less %4, %rows; %y = if %c! {; %a = neg %x; yield %a; } else {; yield %x; }", "the way that it takes"),
        (
            "%y = loop %count, %yes, %x! (%t: i64[], %go: bool[], %v: f32[?, 3, 4]) {; %n = add %v, %x; yield %go, %n; }",
            "the way that it takes",
        ),
        (
            "%y = loop %one, %yes, %x (%t: i64[], %go: bool[], %v: f32[?, 3, 4]) {; %n = softmax %v axis=0!; yield %go, %n; }",
            "along the batch axis",
        ),
    ] {
        split(body, 1).unwrap();
        let error = split(body, 2).expect_err(body);
        let message = error.to_string();
        assert!(
            error.kind() == ErrorKind::Model && message.contains(r#"node "culprit""#) && message.contains(reason),
            "{body}: {message}"
        );
    }
    assert!(
        split("%y = neg %rows", 2).unwrap_err().to_string().contains(r#"output "y" depends on the number of rows"#)
    );
    // With two rows or more this keeps their axis, and with one it does not.
    split("%y = squeeze %x", 2).unwrap();
    assert!(split("%y = squeeze %x!", 3).unwrap_err().to_string().contains("parts with 1 of its 5 rows"));
}
