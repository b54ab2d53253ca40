//! The `MILLSTREAM_*` environment variables. Nothing else reads them.

use std::ffi::OsString;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use crate::{Error, Result};

const MAX_THREADS: usize = 1024;
/// The most devices that one process may have.
pub const MAX_DEVICES: usize = 128;

/// Which device to open.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DeviceChoice {
    /// The fastest that is present, and never a software GPU.
    #[default]
    Auto,
    Cpu,
    Cuda(usize),
    /// Without a number, the best adapter.
    Wgpu(Option<usize>),
    /// Frameworks behave as if millstream were not installed.
    Off,
}

impl DeviceChoice {
    const VALID: &str = "auto, cpu, cuda, cuda:N, wgpu, wgpu:N or off";

    /// Reads `MILLSTREAM_DEVICE` alone, whatever the other variables hold.
    pub fn from_env() -> Result<Self> {
        let only = |name: &str| std::env::var_os(name).filter(|_| name == "MILLSTREAM_DEVICE");
        Ok(Settings::from_variables(only)?.device)
    }
}

impl FromStr for DeviceChoice {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let invalid = || Error::Invalid(format!("{text:?} is not {}", Self::VALID));
        let lower = text.trim().to_lowercase();
        let (kind, number) = match lower.split_once(':') {
            Some((kind, number)) => (kind, Some(number.parse().map_err(|_| invalid())?)),
            None => (lower.as_str(), None),
        };
        match (kind, number) {
            ("auto", None) => Ok(Self::Auto),
            ("cpu", None) => Ok(Self::Cpu),
            ("off", None) => Ok(Self::Off),
            ("cuda", _) => Ok(Self::Cuda(number.unwrap_or(0))),
            ("wgpu", _) => Ok(Self::Wgpu(number)),
            _ => Err(invalid()),
        }
    }
}

/// When a program's schedules are timed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TuningMode {
    /// In a small share of the time that it has run for.
    #[default]
    On,
    /// From its first runs on, whatever that costs.
    Eager,
    /// Never, and what the cache holds of earlier timings is not used.
    Off,
}

/// How devices are opened. The default uses no files and no environment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    pub device: DeviceChoice,
    /// The folder of the disk cache, if there is to be one.
    pub cache: Option<PathBuf>,
    pub threads: usize,
    /// How many devices the CPU appears as.
    pub cpu_devices: Option<usize>,
    /// How long a device waits for another in a collective.
    pub collective_timeout: Duration,
    /// The most bytes to allocate on a device, in place of the size of its memory.
    pub memory: Option<usize>,
    /// Whether ops may go to a library, in place of generated code.
    pub libraries: bool,
    pub tuning: TuningMode,
    /// The LLVM library to load, in place of the one that would be found.
    pub llvm: Option<PathBuf>,
    pub dump: Option<PathBuf>,
    pub profile: Option<PathBuf>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            device: DeviceChoice::Auto,
            cache: None,
            threads: std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS),
            cpu_devices: None,
            collective_timeout: Duration::from_secs(300),
            memory: None,
            libraries: true,
            tuning: TuningMode::On,
            llvm: None,
            dump: None,
            profile: None,
        }
    }
}

impl Settings {
    pub fn from_env() -> Result<Self> {
        Self::from_variables(|name| std::env::var_os(name))
    }

    fn from_variables(lookup: impl Fn(&str) -> Option<OsString>) -> Result<Self> {
        let variables = Variables(lookup);
        let default = Self::default();
        let device =
            variables.parse("MILLSTREAM_DEVICE", DeviceChoice::VALID, |t| t.parse().ok())?;
        let counts = format!("a number from 1 to {MAX_THREADS}");
        let threads = variables.parse("MILLSTREAM_THREADS", &counts, |text| {
            text.parse().ok().filter(|count| (1..=MAX_THREADS).contains(count))
        })?;
        let counts = format!("a number from 1 to {MAX_DEVICES}");
        let cpu_devices = variables.parse("MILLSTREAM_CPU_DEVICES", &counts, |text| {
            text.parse().ok().filter(|count| (1..=MAX_DEVICES).contains(count))
        })?;
        let device = match device.unwrap_or(default.device) {
            DeviceChoice::Auto if cpu_devices.is_some() => DeviceChoice::Cpu,
            device => device,
        };
        let seconds = "a number of seconds from 1 to 1000000";
        let timeout = variables.parse("MILLSTREAM_COLLECTIVE_TIMEOUT", seconds, |text| {
            text.parse().ok().filter(|count| (1..=1_000_000).contains(count))
        })?;
        let libraries =
            variables.parse("MILLSTREAM_LIBRARIES", "on or off", |text| match text {
                "on" => Some(true),
                "off" => Some(false),
                _ => None,
            })?;
        let tuning =
            variables.parse("MILLSTREAM_TUNING", "on, eager or off", |text| match text {
                "on" => Some(TuningMode::On),
                "eager" => Some(TuningMode::Eager),
                "off" => Some(TuningMode::Off),
                _ => None,
            })?;
        let cache = match variables.get("MILLSTREAM_CACHE") {
            Some(_) => variables.path("MILLSTREAM_CACHE"),
            None => dirs::cache_dir().map(|folder| folder.join("millstream")),
        };
        Ok(Self {
            device,
            cpu_devices,
            collective_timeout: timeout.map_or(default.collective_timeout, Duration::from_secs),
            cache,
            threads: threads.unwrap_or(default.threads),
            memory: variables.parse(
                "MILLSTREAM_MEMORY",
                "a size such as 512M or 8G",
                parse_size,
            )?,
            libraries: libraries.unwrap_or(default.libraries),
            tuning: tuning.unwrap_or(default.tuning),
            llvm: variables.path("MILLSTREAM_LLVM"),
            dump: variables.path("MILLSTREAM_DUMP"),
            profile: variables.path("MILLSTREAM_PROFILE"),
        })
    }
}

struct Variables<F>(F);

impl<F: Fn(&str) -> Option<OsString>> Variables<F> {
    /// The value without the spaces round it. An empty one counts as unset.
    fn get(&self, name: &str) -> Option<OsString> {
        let value = self.0(name)?;
        let value = value.to_str().map(|text| text.trim().into()).unwrap_or(value);
        (!value.is_empty()).then_some(value)
    }

    /// An absolute path, so that it means the same after the program changes its folder.
    fn path(&self, name: &str) -> Option<PathBuf> {
        let value = self.get(name).filter(|value| !value.eq_ignore_ascii_case("off"))?;
        Some(std::path::absolute(&value).unwrap_or_else(|_| value.into()))
    }

    fn parse<T>(
        &self,
        name: &str,
        valid: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<T>> {
        let Some(value) = self.get(name) else { return Ok(None) };
        let invalid = || Error::Invalid(format!("{name} is {value:?}, but must be {valid}"));
        parse(&value.to_string_lossy().to_lowercase()).map(Some).ok_or_else(invalid)
    }
}

fn parse_size(text: &str) -> Option<usize> {
    let (digits, shift) = [('k', 10), ('m', 20), ('g', 30)]
        .into_iter()
        .find_map(|(unit, shift)| Some((text.strip_suffix(unit)?, shift)))
        .unwrap_or((text, 0));
    digits.parse::<usize>().ok()?.checked_mul(1 << shift).filter(|&bytes| bytes > 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(name: &str, value: &str) -> Result<Settings> {
        Settings::from_variables(|asked| (asked == name).then(|| value.into()))
    }

    #[test]
    fn case_and_spaces_do_not_matter() {
        assert_eq!(with("MILLSTREAM_DEVICE", " CUDA:1 ").unwrap().device, DeviceChoice::Cuda(1));
        assert_eq!(with("MILLSTREAM_DEVICE", " ").unwrap().device, DeviceChoice::Auto);
        assert_eq!(with("MILLSTREAM_CACHE", " Off").unwrap().cache, None);
        assert_eq!(with("MILLSTREAM_MEMORY", "3M ").unwrap().memory, Some(3 << 20));
        assert!(!with("MILLSTREAM_LIBRARIES", "OFF").unwrap().libraries);
    }

    #[test]
    fn a_bad_value_names_the_variable_and_the_valid_values() {
        for (name, value, valid) in [
            ("MILLSTREAM_DEVICE", "cpu:1", "wgpu:N"),
            ("MILLSTREAM_THREADS", "0", "from 1"),
            ("MILLSTREAM_CPU_DEVICES", "129", "to 128"),
            ("MILLSTREAM_COLLECTIVE_TIMEOUT", "1m", "seconds"),
            ("MILLSTREAM_MEMORY", "99999999999999g", "512M"),
            ("MILLSTREAM_LIBRARIES", "maybe", "on or off"),
            ("MILLSTREAM_TUNING", "1", "eager"),
        ] {
            let message = with(name, value).unwrap_err().to_string();
            assert!(message.contains(name) && message.contains(valid), "{message}");
        }
    }
}
