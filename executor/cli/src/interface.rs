//! Compares the command's flags with their snapshot, `docs/interface/command.txt`.

use std::fmt::Write;

use clap::{Arg, CommandFactory};

fn describe(argument: &Arg) -> String {
    let names = argument.get_long().map(|long| format!("--{long}")).into_iter();
    let mut words: Vec<_> = names.chain(argument.get_short().map(|short| format!("-{short}"))).collect();
    if argument.get_action().takes_values() {
        let choices: Vec<_> = argument.get_possible_values().iter().map(|value| value.get_name().to_owned()).collect();
        words.push(match argument.get_value_names() {
            Some(names) if choices.is_empty() => names.join(" "),
            _ => choices.join("|"),
        });
        words.extend(argument.get_default_values().iter().map(|value| format!("[default: {}]", value.display())));
    }
    // A default that depends on other flags is known only to the help.
    let help = argument.get_help().map(ToString::to_string).unwrap_or_default();
    words.extend(help.find("[default: ").map(|start| help[start..].to_owned()));
    let values_help = argument.get_possible_values().into_iter().filter_map(|value| {
        value.get_help()?.to_string().contains("(unstable").then(|| format!("[unstable: {}]", value.get_name()))
    });
    words.extend(values_help);
    let unstable = if help.contains("cuda:N (unstable") { "[unstable: cuda:N]" } else { "[unstable]" };
    let marks = [
        (argument.is_required_set(), "[required]"),
        (matches!(argument.get_action(), clap::ArgAction::Append), "[repeatable]"),
        (help.contains("(unstable"), unstable),
    ];
    words.extend(marks.into_iter().filter(|(applies, _)| *applies).map(|(_, mark)| mark.to_owned()));
    words.join(" ")
}

#[test]
fn the_flags_are_those_of_the_snapshot() {
    let mut oarlock = crate::Command::command().disable_help_subcommand(true);
    let mut text = String::new();
    oarlock.build();
    for command in [&oarlock].into_iter().chain(oarlock.get_subcommands()) {
        for argument in command.get_arguments() {
            writeln!(text, "{} {}", command.get_bin_name().unwrap_or("oarlock"), describe(argument)).unwrap();
        }
    }
    snapshot::compare("command.txt", &text);
}

#[path = "../tests/snapshot/mod.rs"]
mod snapshot;
