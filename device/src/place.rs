//! The names of devices.

use std::fmt;
use std::str::FromStr;

use crate::Error;

/// Where bytes live and work runs. As text it is `cpu`, `sim`, `cuda:N`, or a custom place's `name:N`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Place {
    /// The host's processor and memory.
    #[default]
    Cpu,
    /// The [simulated device](crate::sim).
    Sim,
    /// The NVIDIA GPU of this number.
    ///
    /// **Unstable.** It has not run on a GPU, so what any call does at such a place may change.
    Cuda(u32),
    /// A device with a [back end](crate::Backend) of your own. [`Device::new`](crate::Device::new) opens it, so it is
    /// not read from text.
    Custom {
        /// The kind of device, such as `dsp`.
        name: &'static str,
        /// Which one of that kind it is.
        number: u32,
    },
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.pad("cpu"),
            Self::Sim => f.pad("sim"),
            Self::Cuda(number) => f.pad(&format!("cuda:{number}")),
            Self::Custom { name, number } => f.pad(&format!("{name}:{number}")),
        }
    }
}

impl FromStr for Place {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match text.trim().to_ascii_lowercase().as_str() {
            "cpu" => Some(Self::Cpu),
            "sim" => Some(Self::Sim),
            "cuda" => Some(Self::Cuda(0)),
            other => other.strip_prefix("cuda:").and_then(|number| number.parse().ok()).map(Self::Cuda),
        }
        .ok_or_else(|| Error::UnknownPlace { text: text.into() })
    }
}
