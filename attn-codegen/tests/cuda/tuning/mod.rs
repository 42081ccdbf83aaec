//! Schedules and tuning tables.

use std::collections::HashSet;

use attn_codegen::cuda::schedule::{Class, Settings, Slot, Space, TableError, TuningTable, shipped, shipped_schedules};
use attn_codegen::cuda::{Pipeline, kernels};
use attn_spec::cuda::{Family, SHARED_SM86, SHARED_SM90};
use attn_spec::{DType, Features, Key, Storage};

use super::{additive, causal, key};

const VERSION_1: &str = include_str!("version-1.toml");
const H100: &str = "NVIDIA H100 80GB HBM3";

fn llama() -> Key {
    key(DType::Bf16, [128, 128], causal())
}

fn space(key: &Key, family: Family) -> Space {
    Space::new(key, family, SHARED_SM90).unwrap()
}

fn settings(numbers: &[(&str, u32)]) -> Settings {
    Settings(numbers.iter().map(|&(name, value)| (name.to_owned(), value)).collect())
}

#[test]
fn a_table_of_version_1_opens_and_is_written_back_the_same() {
    let table = TuningTable::parse(VERSION_1).unwrap();
    assert_eq!((&*table.gpu, table.entries.len()), (H100, 5));
    assert_eq!(table.to_string().split_once('\n').unwrap().1, VERSION_1.split_once('\n').unwrap().1);
    let schedule = |key: &Key, family, class| {
        let space = space(key, family);
        (space.resolve(&table.entries[&space.slot(class)].settings).unwrap(), space.default)
    };
    for dtype in [DType::Bf16, DType::F16] {
        let (long, _) = schedule(&Key { dtype, ..llama() }, Family::Hopper, Class::Long);
        assert!(matches!(long.tiling.pipeline, Pipeline::Hopper(it) if it.stages == [1, 2, 2] && it.optimistic));
        assert_eq!((long.tiling.rows, long.tiling.keys), (128, 160));
    }
    let (medium, default) = schedule(&llama(), Family::Hopper, Class::Medium);
    assert!(matches!(medium.tiling.pipeline, Pipeline::Hopper(it) if !it.take_turns));
    assert_eq!(medium.tiling.keys, default.tiling.keys);
    let cached = Key { storage: Storage { paged: true, fp8: Some(DType::E4M3), ..Storage::default() }, ..llama() };
    let (huge, _) = schedule(&cached, Family::Decode, Class::Huge);
    assert_eq!((huge.tiling.launch().threads, huge.workers, huge.least_blocks), (32, Some(6), None));
    let (small, default) = schedule(&cached, Family::Decode, Class::Small);
    assert_eq!(small, default);
    let (short, _) = schedule(&key(DType::F16, [56, 56], Features::default()), Family::Ampere, Class::Short);
    assert_eq!(short.tiling.pipeline, Pipeline::Ampere { bands: 1 });
}

#[test]
fn the_bounds_of_the_classes_are_those_of_version_1() {
    let tiled = [2048, 2049, 8192, 8193].map(|keys| Class::of_tiled(25_600, keys, 100).unwrap().name());
    assert_eq!((tiled, Class::of_tiled(25_599, 4096, 100)), (["short", "medium", "medium", "long"], None));
    let decode = [16 << 20, (16 << 20) + 1, 256 << 20, (256 << 20) + 1].map(|bytes| Class::of_decode(bytes).name());
    assert_eq!(decode, ["small", "large", "large", "huge"]);
}

#[test]
fn damaged_and_foreign_files_are_told_apart() {
    let folder = tempfile::tempdir().unwrap();
    let read = |bytes: &[u8]| {
        std::fs::write(folder.path().join("table"), bytes).unwrap();
        TuningTable::read(&folder.path().join("table"), H100).map_err(|error| error.to_string())
    };
    let edits = [
        ("version = 1", "version = 2\nnews = [1]", "foreign: it has version 2"),
        ("H100", "A100", "foreign: it is for NVIDIA A100"),
        ("version = 1", "", "damaged: it has no `version`"),
        ("keys = 160", "keys = -160", "damaged: line 13: expected a whole number"),
        ("keys = 160", "keys = 4294967296", "damaged: line 13"),
        ("1.045", "nan", "damaged: line 13"),
        ("small = { }", "small = 3", "damaged: line 10: expected a table"),
        ("take_turns = 0 }", "take_tu", "damaged: line 14"),
    ];
    for (old, new, words) in edits {
        let error = read(VERSION_1.replace(old, new).as_bytes()).unwrap_err();
        assert!(error.contains(words), "{error}");
    }
    assert!(read(b"\xff\xfe").unwrap_err().contains("UTF-8") && read(&[b' '; 5 << 20]).unwrap_err().contains("over"));
    assert!(matches!(TuningTable::read(folder.path(), H100), Err(TableError::Unreadable(_))));
}

#[test]
fn any_name_survives_writing() {
    let mut table = TuningTable::new("a \"b\" \\ \n é");
    let slot = Slot { family: "x.y".into(), key: String::new(), class: "]".into() };
    assert!(!slot.is_known());
    table.entries.entry(slot).or_default().settings = settings(&[("a b", 1)]);
    assert_eq!(TuningTable::parse(&table.to_string()).unwrap(), table);
}

#[test]
fn every_schedule_is_distinct_fits_its_card_and_survives_a_table() {
    let spaces = [(Family::Hopper, SHARED_SM90), (Family::Ampere, SHARED_SM86), (Family::Decode, SHARED_SM86)];
    for (family, shared_bytes) in spaces {
        let space = Space::new(&key(DType::F16, [192, 128], Features::default()), family, shared_bytes).unwrap();
        let (all, fits) = (space.all(), |launch: attn_spec::cuda::Launch| launch.shared_bytes <= shared_bytes);
        let usual = kernels(&space.key).into_iter().find(|it| it.launch.family == family && fits(it.launch)).unwrap();
        assert_eq!(space.kernel(all[0]).source, usual.source);
        assert!(all.len() > 8 && all.iter().collect::<HashSet<_>>().len() == all.len());
        for schedule in all {
            assert!(fits(schedule.tiling.launch()));
            assert_eq!(space.resolve(&space.settings(schedule)), Ok(schedule));
        }
    }
}

#[test]
fn an_entry_that_is_not_legal_says_why() {
    let refusal = |key: &Key, numbers: &[_]| space(key, Family::Hopper).resolve(&settings(numbers)).unwrap_err();
    assert!(refusal(&llama(), &[("lanes", 2)]).contains("no setting `lanes`"));
    assert!(refusal(&llama(), &[("keys", u32::MAX)]).contains("`keys` can't be"));
    assert!(refusal(&llama(), &[("keys", 192), ("k_stages", 4)]).contains("no kernel with keys=192 k_stages=4"));
    let in_fp8 = Key { storage: Storage { fp8: Some(DType::E4M3), ..Storage::default() }, ..llama() };
    assert!(refusal(&in_fp8, &[("optimistic", 1)]).contains("no kernel"));
    assert!(refusal(&llama(), &[("bias_stages", 1)]).contains("no setting"));
    assert!(
        space(&key(DType::Bf16, [128, 128], additive()), Family::Hopper)
            .resolve(&settings(&[("bias_stages", 1)]))
            .is_ok()
    );
    let reason = |key: Key| Space::new(&key, Family::Hopper, SHARED_SM90).err().unwrap();
    assert!(reason(Key { backward: true, ..llama() }).contains("backward"));
    assert!(reason(Key { dtype: DType::F32, ..llama() }).contains("f32"));
}

#[test]
fn every_shipped_entry_is_legal_and_differs_from_the_default() {
    assert!(shipped(H100).is_some() && shipped("NVIDIA H100 PCIe").is_none());
    let schedules = shipped_schedules().unwrap();
    assert!(!schedules.is_empty());
    for (space, schedule) in schedules {
        assert_ne!(schedule, space.default, "{}", space.key);
    }
}
