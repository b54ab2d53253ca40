//! The NVIDIA back end. It needs only the driver, which it loads at run time.

mod control;
mod custom;
mod device;
mod driver;
mod functions;
mod libraries;
mod memory;
pub mod nccl;
pub mod ptx;
mod queue;
mod replay;
mod sass;
mod steps;
mod transfer;

pub use device::{example_target, list, listings, machine, open};

fn knob(name: &str, default: usize) -> usize {
    std::env::var(format!("KNOB_{name}")).map_or(default, |text| text.parse().unwrap())
}

struct Timer(usize, std::time::Instant);
impl Timer {
    fn new(i: usize) -> Self {
        Self(i, std::time::Instant::now())
    }
}
impl Drop for Timer {
    fn drop(&mut self) {
        static T: parking_lot::Mutex<[(f64, usize); 4]> = parking_lot::Mutex::new([(0.0, 0); 4]);
        let mut t = T.lock();
        let e = &mut t[self.0];
        e.0 += self.1.elapsed().as_secs_f64();
        e.1 += 1;
        if e.1 == 500 {
            if knob("TIMES", 0) == 1 {
                eprintln!("TIME {} {:.1}", self.0, e.0 * 2e3);
            }
            *e = (0.0, 0);
        }
    }
}
