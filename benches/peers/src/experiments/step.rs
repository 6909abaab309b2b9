//! The parts of experiments that run in a process of their own, so that one can be killed and so
//! that each one's memory is its own.

use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use clap::ValueEnum;
use serde_json::Value;

use super::{beside, scale};
use crate::contenders::Who;

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Step {
    Load,
    Open,
    Whole,
    BesideLastword,
    BesideFjall,
}

impl Step {
    /// Does it in a new process, and returns its figures.
    pub fn spawn(self, dir: &Path, scale: f64) -> Result<Value> {
        let name = self.to_possible_value().context("the step has no name")?;
        let name = name.get_name();
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["--step", name, "--scale", &scale.to_string(), "--dir"]).arg(dir);
        let figures: Value =
            serde_json::from_slice(&command.stderr(Stdio::inherit()).output()?.stdout)
                .with_context(|| format!("step {name} failed"))?;
        eprintln!("  {name} at scale {scale}: {figures}");
        Ok(figures)
    }

    /// Does it in this process, and prints its figures.
    pub fn run(self, dir: &Path, scale: f64) -> Result<()> {
        let figures = match self {
            Self::Load => scale::load_and_abandon(dir, scale),
            Self::Open => scale::open_and_get(dir, scale),
            Self::Whole => scale::use_whole(dir, scale),
            Self::BesideLastword => beside::write_and_get(Who::Lastword, dir, scale),
            Self::BesideFjall => beside::write_and_get(Who::Fjall, dir, scale),
        }?;
        println!("{figures}");
        Ok(())
    }
}

pub fn figure(figures: &Value, name: &str) -> Result<f64> {
    figures[name].as_f64().with_context(|| format!("a step gave no figure for {name}"))
}
