//! Talks to the process that runs the kernels. Only the end of its process stops a kernel that hangs, and after a
//! fault a process can't use the GPU again. So whatever goes wrong, the next request gets a new one.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, Error, Result, bail};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Requests and replies are lines of JSON, and a reply is a `Result` whose error is a string.
pub struct Link {
    command: Command,
    process: Option<Process>,
}

struct Process {
    child: Child,
    replies: Receiver<String>,
}

impl Link {
    pub fn new(mut command: Command) -> Self {
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        Self { command, process: None }
    }

    pub fn ask<T: DeserializeOwned>(&mut self, request: &impl Serialize, patience: Duration) -> Result<T> {
        let mut process = self.process.take().map_or_else(|| Process::start(&mut self.command), Ok)?;
        // If it has ended, the wait for its reply says how.
        _ = writeln!(process.child.stdin.as_ref().expect("it is piped"), "{}", serde_json::to_string(request)?);
        let line = match process.replies.recv_timeout(patience) {
            Ok(line) => line,
            Err(RecvTimeoutError::Timeout) => bail!("it hung, and was stopped after {patience:?}"),
            Err(RecvTimeoutError::Disconnected) => bail!("its process ended with {}", process.child.wait()?),
        };
        let reply = serde_json::from_str::<Result<T, String>>(&line)?.map_err(Error::msg)?;
        self.process = Some(process);
        Ok(reply)
    }
}

impl Process {
    fn start(command: &mut Command) -> Result<Self> {
        let mut child = command.spawn().context("can't start the process that runs the kernels")?;
        let (lines, (sender, replies)) = (BufReader::new(child.stdout.take().expect("it is piped")), mpsc::channel());
        std::thread::spawn(move || lines.lines().map_while(Result::ok).try_for_each(|line| sender.send(line)));
        Ok(Self { child, replies })
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

/// The other end: answers requests until there are no more.
pub fn serve<R: DeserializeOwned>(mut answer: impl FnMut(R) -> Result<serde_json::Value>) -> Result<()> {
    for line in std::io::stdin().lines() {
        let reply = answer(serde_json::from_str(&line?)?).map_err(|error| format!("{error:#}"));
        say!("{}", serde_json::to_string(&reply)?);
    }
    Ok(())
}

#[test]
#[cfg(unix)]
fn a_hang_a_crash_or_an_error_is_reported_and_the_next_request_gets_a_new_process() {
    let script = r#"n=0; while read -r line; do n=$((n + 1)); case $line in
        1) echo "{\"Ok\": $n}";; 2) exec sleep 60;; 3) exit 7;; 4) echo '{"Err": "row 5 is wrong"}';; esac; done"#;
    let mut command = Command::new("sh");
    command.args(["-c", script]);
    let mut link = Link::new(command);
    let mut ask = |request: u32| {
        let patience = Duration::from_millis(if request == 2 { 50 } else { 30_000 });
        link.ask::<u32>(&request, patience).map_err(|error| error.to_string())
    };
    for (request, words) in [(2, "hung"), (3, "7"), (4, "row 5 is wrong")] {
        assert_eq!([ask(1), ask(1)], [Ok(1), Ok(2)]);
        assert!(ask(request).unwrap_err().contains(words));
    }
}
