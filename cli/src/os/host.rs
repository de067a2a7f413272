//! The machine that a program would run on.

use std::fmt;

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum System {
    Linux,
    MacOs,
    Windows,
    /// A managed assembly, which runs wherever Mono or .NET does.
    DotNet,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cpu {
    X86_64,
    Arm64,
    /// Apple's arm64 with pointer authentication.
    Arm64e,
    Any32Bit,
    Other,
}

#[derive(Clone, Copy, Debug)]
pub struct Host {
    pub system: System,
    /// The hardware's architecture, even under Rosetta.
    pub cpu: Cpu,
    /// Whether this process runs under Rosetta, which its children inherit if they can.
    pub is_translated: bool,
}

impl Host {
    pub fn current() -> Self {
        let is_translated = cfg_select! {
            target_os = "macos" => tinymemmgr_runtime::process::is_translated(),
            _ => false,
        };
        let is_arm = cfg!(target_arch = "aarch64") || is_translated;
        Self {
            system: if cfg!(target_os = "macos") { System::MacOs } else { System::Linux },
            cpu: if is_arm { Cpu::Arm64 } else { Cpu::X86_64 },
            is_translated,
        }
    }

    /// Returns the host whose rules apply to a macOS program: this Mac, or else Apple silicon.
    pub fn to_mac(self) -> Self {
        let apple_silicon = Self { system: System::MacOs, cpu: Cpu::Arm64, is_translated: false };
        if self.system == System::MacOs { self } else { apple_silicon }
    }

    /// Returns the architecture that this process runs as.
    pub fn get_process_cpu(self) -> Cpu {
        if self.is_translated { Cpu::X86_64 } else { self.cpu }
    }

    /// Selects the slice that runs natively or, failing that, under Rosetta.
    pub fn select_slice(self, slices: &[Cpu]) -> Option<Cpu> {
        let runnable: &[Cpu] = match (self.system, self.cpu) {
            (System::MacOs, Cpu::Arm64) => &[Cpu::Arm64e, Cpu::Arm64, Cpu::X86_64],
            _ => &[self.cpu],
        };
        runnable.iter().copied().find(|cpu| slices.contains(cpu))
    }
}

impl fmt::Display for System {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(match self {
            Self::Linux => "Linux",
            Self::MacOs => "macOS",
            Self::Windows => "Windows",
            Self::DotNet => ".NET",
        })
    }
}

impl fmt::Display for Cpu {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(match self {
            Self::X86_64 => "x86_64",
            Self::Arm64 => "arm64",
            Self::Arm64e => "arm64e",
            Self::Any32Bit => "32-bit",
            Self::Other => "another processor",
        })
    }
}
