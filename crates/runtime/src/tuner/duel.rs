//! Decides from pairs of timings whether a challenger is clearly faster than the holder.
//!
//! It is a sequential sign test. The two times of a pair are taken back to back, so a slow drift of the
//! machine cancels, and an outlier costs only its own pair. Whatever is not proved goes to the holder.

use std::time::Duration;

/// Leads are in standard deviations of a coin's tosses. To win takes at least seven pairs, and to be
/// dismissed early three.
const WINNING_LEAD: f64 = 2.6;
const LOSING_LEAD: f64 = -1.5;

pub struct Duel {
    margin: f64,
    most_pairs: u32,
    pairs: u32,
    /// The pairs in which the challenger was faster, and those in which it was so by the margin.
    wins: u32,
    clear_wins: u32,
}

impl Duel {
    /// The challenger must be faster too often for chance, and in the median by `margin`.
    pub fn new(margin: f64, most_pairs: u32) -> Self {
        Self { margin, most_pairs, pairs: 0, wins: 0, clear_wins: 0 }
    }

    /// Whether the challenger has won, once that is decided.
    pub fn add(&mut self, holder: Duration, challenger: Duration) -> Option<bool> {
        self.pairs += 1;
        self.wins += u32::from(challenger < holder);
        self.clear_wins += u32::from(challenger < holder.mul_f64(1.0 - self.margin));
        let pairs = f64::from(self.pairs);
        let [lead, clear_lead] =
            [self.wins, self.clear_wins].map(|wins| (2.0 * f64::from(wins) - pairs) / pairs.sqrt());
        let has_won = lead >= WINNING_LEAD && clear_lead > 0.0;
        (has_won || clear_lead <= LOSING_LEAD || self.pairs >= self.most_pairs).then_some(has_won)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The verdict and the pairs that it took, for a challenger with these times to the holder's 100.
    fn against(times: &[u64]) -> (bool, u32) {
        let mut duel = Duel::new(0.02, 30);
        let add = |&time| duel.add(Duration::from_micros(100), Duration::from_micros(time));
        (times.iter().cycle().find_map(add).unwrap(), duel.pairs)
    }

    #[test]
    fn only_a_steady_lead_beyond_the_margin_wins() {
        assert_eq!(against(&[95]), (true, 7));
        assert_eq!(against(&[97, 99, 97]), (true, 7));
        assert_eq!(against(&[99]), (false, 3));
        assert_eq!(against(&[90, 99, 99]), (false, 21));
        assert_eq!(against(&[10, 101]), (false, 30));
        assert!(against(&[900, 95, 95, 95, 95, 95, 95, 95, 95, 95, 95]).0);
    }
}
