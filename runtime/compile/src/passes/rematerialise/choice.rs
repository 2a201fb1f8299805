//! Chooses the activations to drop, by playing the step with each of a family of choices.
//!
//! A choice cuts the forward pass into segments, where few bytes cross from one to the next. It keeps
//! what crosses, what is expensive for its bytes, and the end of the pass, which is needed at once.
//! The backward pass then holds one segment's other activations at a time.

use std::collections::VecDeque;

use super::timeline::{Activation, Cost, Timeline, totals};

/// The exchange rates that are tried: the percent of memory that is spent to save a percent of time.
const RATES: [f64; 6] = [1.0, 0.5, 2.0, 0.25, 4.0, 0.0];
/// The sizes of segment that are tried, each smaller than the last by a factor of √2.
const SEGMENT_SIZES: i32 = 16;
/// The most positions that are tried as the start of the end that is kept.
const ENDINGS: usize = 64;

/// For each activation, whether it is dropped.
pub fn choose(timeline: &Timeline) -> Vec<bool> {
    let none = vec![false; timeline.activations.len()];
    let plain = timeline.cost(&none);
    // A percent of memory counts for as much as a percent of time.
    let score = |is_dropped: &[bool]| {
        let cost = timeline.cost(is_dropped);
        cost.memory / plain.memory + cost.time / plain.time
    };

    let choices = RATES.iter().flat_map(|&rate| {
        let prices = Prices { timeline, plain, rate };
        (1..=SEGMENT_SIZES).map(move |step| prices.choice(0.5f64.sqrt().powi(step)))
    });
    let best = lowest(choices, |choice| score(&choice.dropped(timeline, choice.last_cut)));
    let Some(best) = best else { return none };

    let endings = (0..timeline.turn).step_by(timeline.turn.div_ceil(ENDINGS).max(1));
    let endings = endings.chain([best.last_cut]).map(|ending| best.dropped(timeline, ending));
    lowest(endings, |is_dropped| score(is_dropped)).unwrap_or(none)
}

/// The first of the items with the lowest score.
fn lowest<T>(items: impl Iterator<Item = T>, score: impl Fn(&T) -> f64) -> Option<T> {
    let scored = items.map(|item| (score(&item), item));
    scored.min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, item)| item)
}

struct Choice {
    /// For each activation, whether it is worth dropping and crosses no cut.
    is_inside: Vec<bool>,
    /// The position at which the last segment starts.
    last_cut: usize,
}

impl Choice {
    /// What is dropped if all that is made from the position `ending` on is kept.
    fn dropped(&self, timeline: &Timeline, ending: usize) -> Vec<bool> {
        let activations = timeline.activations.iter().zip(&self.is_inside);
        activations.map(|(activation, &is_inside)| is_inside && activation.made < ending).collect()
    }
}

/// What keeping each activation costs at one exchange rate.
#[derive(Clone, Copy)]
struct Prices<'a> {
    timeline: &'a Timeline,
    /// The cost of the step with nothing dropped.
    plain: Cost,
    rate: f64,
}

impl Prices<'_> {
    /// Its share of the memory, less the worth of the time that keeping it saves. An activation whose
    /// price is zero is kept wherever the cuts are.
    fn of(&self, activation: &Activation) -> f64 {
        if !activation.can_be_dropped {
            return 0.0;
        }
        let time = self.timeline.tasks[activation.made].time / self.plain.time;
        (activation.bytes / self.plain.memory - self.rate * time).max(0.0)
    }

    /// The choice whose segments each hold at most this fraction of what could be dropped.
    fn choice(&self, fraction: f64) -> Choice {
        let Timeline { activations, turn, .. } = self.timeline;
        let priced = || activations.iter().filter(|activation| self.of(activation) > 0.0);
        let crossings = priced().map(|it| (it.made + 1..it.last_forward_read + 1, self.of(it)));
        let cut_prices = totals(turn + 1, crossings);
        let saved = priced().filter(|activation| activation.last_read >= *turn);
        let saved_before = totals(turn + 1, saved.map(|it| (it.made + 1..turn + 1, it.bytes)));

        let cuts = cheapest_cuts(&cut_prices, &saved_before, fraction * saved_before[*turn]);
        let segment = |position: usize| cuts.partition_point(|&cut| cut <= position);
        let is_inside = |it: &Activation| {
            self.of(it) > 0.0 && segment(it.made) == segment(it.last_forward_read)
        };
        Choice {
            is_inside: activations.iter().map(is_inside).collect(),
            last_cut: cuts.last().copied().unwrap_or(0),
        }
    }
}

/// The cheapest positions, in order, to cut before so that no segment of several tasks saves more than
/// `limit` bytes. Both slices have an entry for each task, and one for the end.
fn cheapest_cuts(prices: &[f64], saved_before: &[f64], limit: f64) -> Vec<usize> {
    // For a cut at each position: the lowest price of it and all before it, and the cut before it.
    let mut totals = vec![0.0; prices.len()];
    let mut previous = vec![0; prices.len()];
    // The cuts that could come before the next one, with their totals in rising order.
    let mut window = VecDeque::from([0]);
    for cut in 1..prices.len() {
        while window.len() > 1 && saved_before[cut] - saved_before[window[0]] > limit {
            window.pop_front();
        }
        previous[cut] = window[0];
        totals[cut] = totals[window[0]] + prices[cut];
        while window.back().is_some_and(|&earlier| totals[earlier] >= totals[cut]) {
            window.pop_back();
        }
        window.push_back(cut);
    }
    let backwards = std::iter::successors(previous.last().copied(), |&cut| Some(previous[cut]));
    let mut cuts: Vec<usize> = backwards.take_while(|&cut| cut > 0).collect();
    cuts.reverse();
    cuts
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_other_cuts_within_the_limit_are_cheaper() {
        const TASKS: usize = 9;
        for seed in 0..100 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let prices: Vec<f64> = (0..=TASKS).map(|_| rng.u8(..6).into()).collect();
            let saved = (0..TASKS).map(|task| (task + 1..TASKS + 1, rng.u8(..5).into()));
            let saved_before = totals(TASKS + 1, saved);
            let limit = f64::from(rng.u8(..12));
            let is_allowed = |cuts: &[usize]| {
                [&[0], cuts, &[TASKS]].concat().windows(2).all(|ends| {
                    ends[1] - ends[0] == 1 || saved_before[ends[1]] - saved_before[ends[0]] <= limit
                })
            };
            let price = |cuts: &[usize]| cuts.iter().map(|&cut| prices[cut]).sum::<f64>();

            let subset = |bits: usize| (1..TASKS).filter(|cut| bits >> cut & 1 == 1).collect();
            let allowed = (0..1 << TASKS).map(subset).filter(|cuts: &Vec<_>| is_allowed(cuts));
            let expected = allowed.map(|cuts| price(&cuts)).fold(f64::INFINITY, f64::min);
            let found = cheapest_cuts(&prices, &saved_before, limit);
            assert!(is_allowed(&found), "seed {seed}");
            assert_eq!(price(&found), expected, "seed {seed}");
        }
    }
}
