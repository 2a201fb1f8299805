//! Which instruction sets this machine has, and which one to use.

use std::fmt;

/// Names a lower instruction set to use instead of the best one.
const VARIABLE: &str = "PURINE_ISA";

/// Whether a model stands in for the instructions of AVX-512.
#[cfg(target_arch = "x86_64")]
const MODELS_AVX512: bool = cfg!(feature = "avx512-model");

/// An instruction set that this machine has. No other can be made, which is what makes it safe to
/// call the kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Isa(pub(crate) Level);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Level {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "aarch64")]
    Neon,
}

impl Isa {
    /// Every instruction set of this machine, the best last.
    pub fn available() -> Vec<Self> {
        let levels = [
            (Level::Portable, true),
            #[cfg(target_arch = "x86_64")]
            (Level::Avx2, is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma")),
            #[cfg(target_arch = "x86_64")]
            (
                Level::Avx512,
                MODELS_AVX512
                    || is_x86_feature_detected!("avx512bw") && is_x86_feature_detected!("avx512vl"),
            ),
            #[cfg(target_arch = "aarch64")]
            (Level::Neon, std::arch::is_aarch64_feature_detected!("neon")),
        ];
        levels
            .into_iter()
            .take_while(|&(_, present)| present)
            .map(|(level, _)| Self(level))
            .collect()
    }

    /// Whether it multiplies `bf16` in hardware. Without that, `bf16` is slower than `f32`.
    pub fn has_bf16(self) -> bool {
        #[cfg(target_arch = "x86_64")]
        if self.0 == Level::Avx512 {
            return MODELS_AVX512 || is_x86_feature_detected!("avx512bf16");
        }
        false
    }

    /// The one that `PURINE_ISA` names, or else the best.
    pub fn chosen() -> Result<Self, String> {
        let (available, wanted) = (Self::available(), std::env::var(VARIABLE).unwrap_or_default());
        let suits =
            |isa: &&Self| wanted.is_empty() || wanted.eq_ignore_ascii_case(&isa.to_string());
        available.iter().rfind(suits).copied().ok_or_else(|| {
            let names: Vec<String> = available.iter().map(Self::to_string).collect();
            format!("{VARIABLE} is `{wanted}`, but this machine has: {}", names.join(", "))
        })
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{:?}", self.0).to_lowercase())
    }
}
