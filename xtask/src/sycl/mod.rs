//! The SYCL back end: on Intel's runtime for CPUs, and on a GPU for someone who has one.

mod ahead;
mod emulated;
mod toolchain;

use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use rayon::prelude::*;

use self::emulated::Bench;
use crate::backends::{Backend, Built};
use crate::cases;
use crate::tools::{Python, bindgen_environment, cargo, command, output, run, target_dir};

/// Of the shared cases.
const GROUPS: [&str; 5] = ["dense", "real", "variants", "cache", "invalid"];
/// What makes the runtime for CPUs compile a kernel in seconds.
const CPU_FLAGS: &str = "-O1 -DATTN_ROLLED";

/// For the runtime for CPUs.
pub const BACKEND: Backend = Backend {
    features: "attn-cli/sycl,attn-conformance/sycl,attn-sycl-check/sycl",
    programs: &["attnsmith", "conformance", "sycl-check"],
    environment: || environment(CPU_FLAGS),
};

/// The shipped specs are left to the JIT, which compiles only the kernels that a check plans.
fn environment(flags: &str) -> Result<Vec<(&'static str, std::ffi::OsString)>> {
    let settings = [("ATTN_SYCL_SPECS", "none"), ("ATTN_SYCL_TARGETS", ""), ("ATTN_SYCL_FLAGS", flags)];
    let mut variables = bindgen_environment()?;
    variables.push(("ATTN_ICPX", toolchain::icpx()?.into()));
    variables.extend(settings.map(|(name, value)| (name, value.into())));
    Ok(variables)
}

/// A name, and the function that checks it.
type Part = (&'static str, fn(&Bench) -> Result<()>);

pub fn check_sample() -> Result<()> {
    check(&[
        ("the shared cases", emulated::cases),
        ("machine code", |bench| ahead::check(bench, &ahead::SAMPLE)),
        ("conformance", emulated::conformance_sample),
        ("the sanitizer", emulated::sanitizer),
        ("a user's crate", emulated::users_crate),
    ])
}

pub fn check_all() -> Result<()> {
    check_sample()?;
    check(&[
        ("conformance as bmg", |bench| emulated::conformance(bench, "bmg", &[])),
        ("conformance as dg2", |bench| emulated::conformance(bench, "dg2", &[])),
        ("more machine code", |bench| ahead::check(bench, &ahead::OTHERS)),
        ("a build without DPC++", |_| without_compiler()),
    ])
}

fn check(parts: &[Part]) -> Result<()> {
    let bench = Bench::new(Built::with(&BACKEND, "dev")?)?;
    parts.par_iter().with_max_len(1).try_for_each(|(name, part)| {
        let start = Instant::now();
        part(&bench).context(*name)?;
        println!("{name}: ok after {} s", start.elapsed().as_secs());
        Ok(())
    })
}

/// `DOCS_RS` hides the compiler, wherever it is.
fn without_compiler() -> Result<()> {
    let folder = target_dir().join("without-dpcpp");
    let mut open = cargo("run --quiet --package attn-sycl-check --features sycl --target-dir");
    let said = failure(open.arg(&folder).args(["--", "variant"]).env("DOCS_RS", "1").env_remove("ATTN_SYCL_SPECS"))?;
    ensure!(said.contains("generated but not compiled") && said.contains("install Intel's DPC++"), "it said: {said}");
    let sources = output(command("find").arg(folder).args(["-path", "*/attnsmith-*/out/sycl/*.cpp"]))?;
    ensure!(!sources.is_empty(), "the shipped specs' kernels were not generated");
    Ok(())
}

/// The conformance suite, the shared cases if they are there, and the benchmark.
pub fn on_gpu() -> Result<()> {
    const PROBLEMS: [&str; 5] = [
        "--dtype f16 --heads 32 --kv-heads 8 --kv-len 4096 --causal",
        "--dtype f16 --heads 32 --kv-heads 8 --kv-len 16384 --causal --window-left 4095",
        "--dtype bf16 --heads 24 --kv-len 4096 --dim 64",
        "--dtype f16 --heads 32 --kv-heads 8 --kv-len 16384 --q-len 1 --causal",
        "--dtype f16 --heads 32 --kv-heads 8 --kv-len 2048 --q-len 1 --batch 32 --causal",
    ];
    let built = Built::with(&Backend { environment: || environment(""), ..BACKEND }, "release")?;
    let program = |name| command(built.path(name));
    run(program("sycl-check").arg("require-gpu"))?;
    let mut results = vec![
        run(program("sycl-check").arg("variant")),
        run(program("conformance").args(["--device", "sycl", "--jobs", "2", "--hang-after", "60"])),
    ];
    match cases::folder() {
        Ok(_) => results.push(shared_cases(&built, &GROUPS).and_then(|mut check| run(&mut check))),
        Err(reason) => println!("the shared cases are left out: {reason}"),
    }
    for problem in PROBLEMS {
        println!("attnsmith bench {problem}");
        results.push(run(program("attnsmith").args(["bench", "--device", "sycl"]).args(problem.split(' '))));
    }
    results.into_iter().collect()
}

/// The command that checks these folders of them.
fn shared_cases(built: &Built, groups: &[&str]) -> Result<Command> {
    let (folder, mut check) = (cases::folder()?, Python::with(&["numpy"])?.interpreter());
    check.arg(folder.join("check.py")).args(groups.iter().map(|group| folder.join(group)));
    check.args(["--device", "sycl", "--command", &format!("{:?}", built.path("attnsmith"))]);
    Ok(check)
}

/// What a command that must fail prints.
fn failure(command: &mut Command) -> Result<String> {
    let output = command.output()?;
    ensure!(!output.status.success(), "{:?} should have failed", command.get_args().collect::<Vec<_>>());
    Ok(String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned())
}
