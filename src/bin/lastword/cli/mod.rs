//! The command line. Each command's file has its arguments, its help and its `run`.
//!
//! They share `context` (the global options, and reaching the store), `backend` and `feed` (the
//! operations, in this process or on a server), `parse` (argument values), `checkpoint` (a
//! consumer's file), `password` and `diagrams`.

mod acl;
mod backend;
mod backup;
mod bench;
mod checkpoint;
mod cluster;
mod compact;
mod config;
mod consume;
mod context;
mod demo;
mod diagrams;
mod feed;
mod group;
mod inspect;
mod keys;
mod parse;
mod password;
mod produce;
mod repair;
mod serve;
mod stats;
mod table;
mod topic;
mod user;

use clap::{CommandFactory, Parser, Subcommand};

use crate::output;
use crate::process::failure::{Failure, Result};
use context::Context;

const AFTER_HELP: &str = "\
Examples:
  lastword demo
  lastword topic create prices --queues 8
  lastword put prices AAPL 191.4
  lastword get prices AAPL
  lastword consume prices --follow

Exit status:
  0  done
  1  no such key, or a condition not met
  2  bad usage or input; an unknown store, topic or group
  3  damaged data
  4  the position is lost: rebuild; or the past that was asked for is gone
  5  anything else, such as a full disk, a locked store or a missing permission";

/// A log-compacted topic store: one log that is both an ordered queue and a key-value table
#[derive(Parser)]
#[command(name = "lastword", version, after_help = AFTER_HELP, max_term_width = 100)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    context: Context,
}

#[derive(Subcommand)]
enum Command {
    Demo(demo::DemoArgs),
    Config(config::ConfigArgs),
    #[command(subcommand)]
    Topic(topic::TopicCommand),
    Produce(produce::ProduceArgs),
    Put(keys::PutArgs),
    Delete(keys::DeleteArgs),
    Get(keys::GetArgs),
    Consume(consume::ConsumeArgs),
    Table(table::TableArgs),
    History(table::HistoryArgs),
    Compact(compact::CompactArgs),
    Stats(stats::StatsArgs),
    #[command(subcommand)]
    Group(group::GroupCommand),
    #[command(subcommand)]
    User(user::UserCommand),
    #[command(subcommand)]
    Acl(acl::AclCommand),
    #[command(subcommand)]
    Cluster(cluster::ClusterCommand),
    Verify(repair::VerifyArgs),
    Repair(repair::RepairArgs),
    Backup(backup::BackupArgs),
    Inspect(inspect::InspectArgs),
    Bench(bench::BenchArgs),
    Serve(serve::ServeArgs),
    /// Print a completion script for a shell
    #[command(after_help = "Examples:\n  source <(lastword completions bash)")]
    Completions {
        /// The shell that is to read it
        shell: clap_complete::Shell,
    },
}

impl Command {
    /// Refuses a command that `--server` would seem to send to a server, but cannot.
    fn check_remote(&self) -> Result {
        let cause = match self {
            Self::Repair(_) => "repair needs the store's files: stop the server, and run it there",
            Self::Serve(_) => "serve holds the store that --dir names",
            Self::Demo(_) | Self::Bench(_) => "this command makes a store of its own",
            _ => return Ok(()),
        };
        Err(Failure::usage(format!("--server does not apply: {cause}")))
    }
}

impl Cli {
    pub fn run(self) -> Result {
        let context = &self.context;
        context.check_user()?;
        if context.server.is_some() {
            self.command.check_remote()?;
        }
        match self.command {
            Command::Demo(args) => demo::run(&args),
            Command::Config(args) => config::run(context, &args),
            Command::Topic(command) => topic::run(context, command),
            Command::Produce(args) => produce::run(context, &args),
            Command::Put(args) => keys::put(context, &args),
            Command::Delete(args) => keys::delete(context, &args),
            Command::Get(args) => keys::get(context, &args),
            Command::Consume(args) => consume::run(context, &args),
            Command::Table(args) => table::table(context, &args),
            Command::History(args) => table::history(context, &args),
            Command::Compact(args) => compact::run(context, &args),
            Command::Stats(args) => stats::run(context, &args),
            Command::Group(command) => group::run(context, command),
            Command::User(command) => user::run(context, command),
            Command::Acl(command) => acl::run(context, command),
            Command::Cluster(command) => cluster::run(context, command),
            Command::Verify(args) => repair::verify(context, &args),
            Command::Repair(args) => repair::repair(context, &args),
            Command::Backup(args) => backup::run(context, &args),
            Command::Inspect(args) => inspect::run(&args),
            Command::Bench(args) => bench::run(context, args),
            Command::Serve(args) => serve::run(context, args),
            Command::Completions { shell } => {
                // Straight to a closed pipe, the generator would panic.
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "lastword", &mut script);
                output::write(&script)
            }
        }
    }
}
