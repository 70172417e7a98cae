use oarlock_device::sim::Call;

use super::*;

fn screen(script: &str) -> Result<String> {
    run_every_way(script, &Device::new(Workers)?)
}

#[test]
fn the_disc_is_drawn_where_each_frame_has_it() {
    let shown = screen("photo = camera\nsmall = decimate photo factor=8\nshow small").unwrap();
    let rows = ["            ", "  ##        ", "            ", "   ###      "];
    assert_eq!(Vec::from_iter(shown.lines()), rows);
}

#[test]
fn the_passes_merge_join_and_drop_steps() {
    let program = compiler::compile(SCRIPT, &operations::definitions(&Arc::default())).unwrap();
    let steps = steps::steps(&program).unwrap();
    let radii = |name: &str| {
        Vec::from_iter(steps.iter().filter(|step| step.call.name == name).map(|step| step.call.int("radius").unwrap()))
    };
    assert_eq!(radii("grow"), [3]);
    assert_eq!(radii("blur"), [1, 2]);
}

#[test]
fn joined_growth_gives_the_same_picture() {
    let joined = "photo = camera\nnear = grow photo radius=1\nfar = grow near radius=2\nshow far";
    // A blur of radius 0 changes nothing, and keeps the pass from matching.
    let apart = joined.replace("far =", "near = blur near radius=0\nfar =");
    assert_eq!(screen(joined).unwrap(), screen(&apart).unwrap());
}

#[test]
fn a_call_that_breaks_its_definition_is_refused_with_its_line() {
    for call in
        ["decimate photo photo photo factor=2", "decimate photo factor=0", "blur photo", "difference photo half"]
    {
        let error = screen(&format!("photo = camera\nhalf = decimate photo factor=2\nwrong = {call}")).unwrap_err();
        assert!(error.to_string().starts_with("line 3: "), "{error}");
    }
}

#[test]
fn the_simulator_notices_a_wait_that_is_left_out() {
    let run = |simulator: &Simulator| screen_after(SCRIPT, |steps| run_on_device(steps, simulator.device(), 3));
    let whole = Simulator::new(0);
    run(&whole).unwrap();
    let is_noticed = |&wait: &u64| {
        let simulator = Simulator::new(0);
        simulator.inject(Call::Wait, Some(wait));
        run(&simulator).is_err_and(|error| error.to_string().starts_with("race"))
    };
    // Some waits, such as a fork's, are implied by others.
    assert!((0..whole.count(Call::Wait)).any(|wait| is_noticed(&wait)));
}

#[test]
fn the_walk_through_quotes_this_code() {
    let sources = [include_str!("operations.rs"), include_str!("compiler.rs"), include_str!("glue.rs")].concat();
    let page = include_str!("../../../../docs/own-runtime.md");
    let blocks = Vec::from_iter(page.split("```rust\n").skip(1).filter_map(|rest| rest.split("```").next()));
    assert!(!blocks.is_empty());
    for line in blocks.into_iter().flat_map(str::lines) {
        assert!(sources.contains(line.trim()), "{line}");
    }
}
