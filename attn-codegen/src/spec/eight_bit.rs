//! A spec's `kv_dtype`, `qk_quant`, `pv_dtype` and `pv_accum`.

use attn_spec::{DType, PvAccum, QkQuant, Quant, parse_name};

use super::check::Checker;
use super::value::Value;
use crate::diagnostic::Fault;

impl Checker<'_> {
    pub fn kv_dtypes(&mut self) -> Vec<Option<DType>> {
        self.optional("kv_dtype", |value| value.choices(kv_dtype)).unwrap_or_else(|| vec![None])
    }

    pub fn quants(&mut self) -> Vec<Option<Quant>> {
        let earlier_faults = self.faults.len();
        let granularities = self.optional("qk_quant", |value| value.choices(granularity)).unwrap_or_else(|| vec![None]);
        if granularities == [None] && self.faults.len() == earlier_faults {
            for name in ["pv_dtype", "pv_accum"].into_iter().filter(|name| self.get(name).is_some()).collect::<Vec<_>>()
            {
                self.refuse(name, &format!("`{name}` belongs to 8-bit attention; set `qk_quant` too"));
            }
        }
        let dtypes =
            self.optional("pv_dtype", |value| value.choices(pv_dtype)).unwrap_or_else(|| vec![Quant::PV_DTYPES[0]]);
        let accums =
            self.optional("pv_accum", |value| value.choices(Value::named)).unwrap_or_else(|| vec![PvAccum::default()]);
        let products = || dtypes.iter().flat_map(|&dtype| accums.iter().map(move |&accum| (dtype, accum)));
        let with = |qk| products().map(move |(pv_dtype, pv_accum)| Some(Quant { qk, pv_dtype, pv_accum }));
        let exact = granularities.contains(&None).then_some(None);
        exact.into_iter().chain(granularities.iter().flatten().copied().flat_map(with)).collect()
    }
}

fn kv_dtype(value: &Value) -> Result<Option<DType>, Fault> {
    let fp8 = value.named::<DType>().ok().filter(|dtype| dtype.is_fp8());
    let is_same = value.text()?.trim().eq_ignore_ascii_case("same");
    if fp8.is_some() || is_same { Ok(fp8) } else { Err(value.expected("e4m3, e5m2, or `same` for the queries' type")) }
}

fn granularity(value: &Value) -> Result<Option<QkQuant>, Fault> {
    let groups = [QkQuant::PerBlock, QkQuant::PerWarp, QkQuant::PerThread].map(|group| (group.name(), Some(group)));
    let names: Vec<_> = [("none", None)].into_iter().chain(groups).collect();
    parse_name("granularity", value.text()?, &names).map_err(|unknown| value.place.fault(unknown))
}

fn pv_dtype(value: &Value) -> Result<DType, Fault> {
    Some(value.named()?).filter(|dtype| Quant::PV_DTYPES.contains(dtype)).ok_or_else(|| value.expected("f16 or e4m3"))
}
