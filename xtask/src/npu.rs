//! The Ascend back end: on the CPU model of the chip, and on an NPU for someone who has one.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use crate::backends::{Backend, Built};
use crate::cases;
use crate::tools::{Python, bindgen_environment, command, root, run};

const CANN: &str = "ASCEND_HOME_PATH";
const GROUPS: [&str; 6] = ["dense", "real", "variants", "cache", "latent", "backward"];
/// The one kernel that the build compiles, and a shared case that it serves.
const EMBEDDED: (&str, &str) = ("fwd_a2_bf16_d64_causal_128x256", "dense/causal-top-left.safetensors");

/// The model stands in for CANN, so the build binds the real `acl.h` and runs a `bisheng`.
pub const BACKEND: Backend = Backend {
    features: "attn-cli/npu,attn-conformance/npu",
    programs: &["attnsmith", "conformance"],
    environment: || {
        let own = [(CANN, model_with_real_headers()?.into()), ("ATTN_NPU_KERNELS", EMBEDDED.0.into())];
        Ok([bindgen_environment()?, own.into()].concat())
    },
};

pub fn check() -> Result<()> {
    on_model(&["--quick"])
}

pub fn check_all() -> Result<()> {
    on_model(&[])
}

pub fn on_hardware() -> Result<()> {
    ensure!(env::var_os(CANN).is_some(), "{CANN} is not set; install CANN 9.1 or later, and source its set_env.sh");
    let built = Built::with(&Backend { environment: bindgen_environment, ..BACKEND }, "release")?;
    run(command(built.path("conformance")).args(["--device", "npu", "--hang-after", "60"]))?;
    if let Err(reason) = cases::folder() {
        println!("the shared cases were not run: {reason}");
        return Ok(());
    }
    shared_cases(&built, "npu", &[])
}

fn on_model(selection: &[&str]) -> Result<()> {
    let built = Built::with(&BACKEND, "dev")?;
    let cache = ("ATTN_CACHE_DIR", cache().into());
    through_cann(&built)?;
    // The cases get the cores of a real chip. The suite has four, so that each takes several pieces of work.
    shared_cases(&built, "npu-model", &[cache.clone(), ("ATTN_NPU_MODEL_CORES", "24".into())])?;
    let mut conformance = command(built.path("conformance"));
    run(conformance.args(["--device", "npu-model", "--hang-after", "300"]).args(selection).envs([cache]))
}

fn cache() -> PathBuf {
    root().join(".tools/npu")
}

/// PyTorch's adapter for Ascend ships ACL's headers. Their licence keeps them out of this repository.
fn model_with_real_headers() -> Result<PathBuf> {
    fs::create_dir_all(cache())?;
    let lock = fs::File::create(cache().join("lock"))?;
    lock.lock()?;
    let model = attn_npu_model::install_in(&cache())?;
    if !model.join("include/acl").exists() {
        let (python, draft) = (Python::with(&["pip"])?, tempfile::tempdir_in(cache())?);
        let download =
            "download --quiet --disable-pip-version-check --no-deps --only-binary=:all: --python-version=3.11";
        run(python.module("pip").args(download.split(' ')).arg("torch-npu==2.14.0").current_dir(&draft))?;
        let unpack = "import glob, zipfile; wheel = zipfile.ZipFile(*glob.glob('*.whl')); \
                      wheel.extractall(members=[it for it in wheel.namelist() if 'include/acl/' in it])";
        run(python.interpreter().args(["-c", unpack]).current_dir(&draft))?;
        fs::rename(draft.path().join("torch_npu/include/acl"), model.join("include/acl"))?;
    }
    Ok(model)
}

fn run_case(built: &Built, case: &Path, device: &str, result: &Path) -> Command {
    let mut attnsmith = command(built.path("attnsmith"));
    attnsmith.arg("run").arg(case).arg("--out").arg(result).args(["--device", device]);
    attnsmith
}

fn require_refusal(attnsmith: &mut Command, words: &str) -> Result<()> {
    let output = attnsmith.output()?;
    let message = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.code() == Some(1) && message.contains(words), "expected `{words}`, but got: {message}");
    Ok(())
}

/// `--device npu` says what to install without CANN. With it, it runs the kernel that the build compiled.
fn through_cann(built: &Built) -> Result<()> {
    let (case, scratch) = (cases::folder()?.join(EMBEDDED.1), tempfile::tempdir()?);
    let attnsmith = || run_case(built, &case, "npu", &scratch.path().join("result"));
    require_refusal(attnsmith().env_remove(CANN), "install the Ascend driver and the CANN toolkit")?;
    let mut embedded = attnsmith();
    embedded.env("ATTN_NO_COMPILE", "1").env("ATTN_CACHE_DIR", scratch.path());
    run(embedded.env(CANN, model_with_real_headers()?))
}

/// Those in 16 bits must pass, and the others must be refused.
fn shared_cases(built: &Built, device: &str, variables: &[(&str, OsString)]) -> Result<()> {
    let (folder, scratch) = (cases::folder()?, tempfile::tempdir()?);
    let mut check = Python::with(&["numpy"])?.interpreter();
    check.arg(folder.join("check.py")).arg(folder.join("invalid"));
    for group in GROUPS {
        for entry in folder.join(group).read_dir()? {
            let case = entry?.path();
            if has_16_bits(&case).with_context(|| format!("{} is no case file", case.display()))? {
                check.arg(case);
            } else {
                let mut attnsmith = run_case(built, &case, device, &scratch.path().join("result"));
                require_refusal(attnsmith.envs(variables.to_vec()), "the NPU can't serve")?;
            }
        }
    }
    let program = format!("{:?}", built.path("attnsmith"));
    run(check.args(["--device", device, "--command", &program]).envs(variables.to_vec()))
}

/// By K's entry in the file's header.
fn has_16_bits(case: &Path) -> Option<bool> {
    let bytes = fs::read(case).ok()?;
    let (length, rest) = bytes.split_first_chunk()?;
    let header = str::from_utf8(rest.get(..u64::from_le_bytes(*length) as usize)?).ok()?;
    Some(header.split_once("\"k\":")?.1.split_once('}')?.0.contains("F16\""))
}
