use std::{num::NonZeroU64, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use raincheck_wire::{duration, status::Code};

use super::stages::GhzArgs;
use crate::{
    engine::RetryPolicy,
    load::{Arrivals, Load, Model, Profile, Stage},
    request::parse_status_code,
};

const DEFAULT_CALLERS: u32 = 50;
const MAX_CALLERS: f64 = 1e6;
const DEFAULT_SECONDS: f64 = 10.0;
const DEFAULT_PROBE_SECONDS: f64 = 5.0;
const DEFAULT_FIRST_PROBE: f64 = 100.0;

#[derive(clap::Args)]
#[command(next_help_heading = "Load")]
pub(super) struct LoadArgs {
    /// Open loop: start this many calls per second, independent of responses
    #[arg(short, long, alias = "rps", value_name = "N")]
    rate: Option<f64>,
    /// Closed loop: this many callers each wait for their response; with a rate, the limit on calls in flight [default: 50]
    #[arg(short, long, value_name = "N")]
    concurrency: Option<u32>,
    /// Open loop with steps, ramps and spikes, like 0..500:10s,2000:1s,500:10s
    #[arg(long, value_name = "STAGES", conflicts_with_all = ["duration", "find_capacity"])]
    stages: Option<Profile>,
    /// Closed loop with steps, ramps and spikes in the number of callers
    #[arg(long, value_name = "STAGES", conflicts_with = "duration")]
    concurrency_stages: Option<Profile>,
    /// How an open loop spaces its calls: even, poisson or burst:SIZE [default: even]
    #[arg(long, value_name = "KIND")]
    arrivals: Option<Arrivals>,
    /// How long to start calls for [default: 10s, or 5s for each probe]
    #[arg(short = 'z', long, value_name = "TIME", value_parser = duration::parse_positive)]
    duration: Option<Duration>,
    /// The same as --duration, which it overrides
    #[arg(short = 'x', long, value_name = "TIME", conflicts_with_all = ["stages", "concurrency_stages"], value_parser = duration::parse_positive)]
    max_duration: Option<Duration>,
    /// Stop after this many calls
    #[arg(short = 'n', long, value_name = "N")]
    pub(super) total: Option<NonZeroU64>,
    /// Send unmeasured load for this long first
    #[arg(long, alias = "warm-up", value_name = "TIME", value_parser = duration::parse)]
    warmup: Option<Duration>,
    /// Do not measure the first N calls, which count toward --total
    #[arg(long = "skipFirst", alias = "skip-first", value_name = "N", conflicts_with_all = ["warmup", "find_capacity"])]
    skip_first: Option<u64>,
    /// With a rate, do not limit the calls in flight by --concurrency
    #[arg(long = "async")]
    is_async: bool,
    /// Each call's deadline, from its due time; 0 for none
    #[arg(short, long, value_name = "TIME", default_value = "20s", value_parser = duration::parse)]
    timeout: Duration,
    /// The limit on an open loop's calls in flight [default: 100000, or fewer if that is over 1 GiB]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub(super) max_in_flight: Option<u32>,
    /// Search for the highest rate that meets every --threshold, starting at --rate
    #[arg(long, requires = "threshold", conflicts_with_all = ["total", "load_schedule"])]
    pub(super) find_capacity: bool,
    /// The highest rate that the search may offer
    #[arg(long, value_name = "N", default_value_t = 1_000_000, requires = "find_capacity", value_parser = clap::value_parser!(u32).range(1..=10_000_000))]
    pub(super) max_rate: u32,
    /// Repeat the arrivals, method mix and template values of an earlier run [default: random]
    #[arg(long, value_name = "N")]
    pub(super) seed: Option<u64>,
    /// Threads that make calls
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=1024))]
    pub(super) cpus: u16,
    /// Retry a failed call up to this many times
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = clap::value_parser!(u32).range(..=1000))]
    retries: u32,
    /// The statuses to retry; a retry of DEADLINE_EXCEEDED gets a fresh deadline
    #[arg(long, value_name = "STATUS", default_value = "UNAVAILABLE", value_delimiter = ',', requires = "retries", value_parser = parse_failure_code)]
    retry_on: Vec<Code>,
    /// The delay before a retry, if the server sends no pushback
    #[arg(long, value_name = "TIME", default_value = "0s", requires = "retries", value_parser = duration::parse)]
    retry_delay: Duration,
    /// Retry without regard to grpc-retry-pushback-ms
    #[arg(long, requires = "retries")]
    ignore_pushback: bool,
    #[command(flatten)]
    ghz: GhzArgs,
}

impl LoadArgs {
    pub(super) fn timeout(&self) -> Option<Duration> {
        Some(self.timeout).filter(|timeout| !timeout.is_zero())
    }

    pub(super) fn retry_policy(&self) -> RetryPolicy {
        RetryPolicy {
            limit: self.retries,
            codes: self.retry_on.clone(),
            delay: self.retry_delay,
            honors_pushback: !self.ignore_pushback,
        }
    }

    pub(super) fn build_load(&self) -> Result<Load> {
        let seconds = match (self.max_duration.or(self.duration), self.total) {
            (Some(duration), _) => duration.as_secs_f64(),
            (None, Some(_)) => f64::INFINITY,
            (None, None) if self.find_capacity => DEFAULT_PROBE_SECONDS,
            (None, None) => DEFAULT_SECONDS,
        };
        let total = self.total.map(u64::from);
        let skipped_count = self.skip_first.unwrap_or(0);
        ensure!(
            total.is_none_or(|total| skipped_count < total),
            "--skipFirst {skipped_count} leaves none of --total to measure"
        );
        let default_rate = self.find_capacity.then_some(DEFAULT_FIRST_PROBE);
        let rate = select_profile(
            seconds,
            ("--rate", self.rate.or(default_rate)),
            ("--stages", &self.stages),
            ("--load-schedule", self.ghz.rate_ramp().map(|ramp| ramp.stages(seconds, total))),
        )?;
        let concurrency = select_profile(
            seconds,
            ("--concurrency", self.concurrency.map(f64::from)),
            ("--concurrency-stages", &self.concurrency_stages),
            (
                "--concurrency-schedule",
                self.ghz.concurrency_ramp().map(|ramp| ramp.stages(seconds, total)),
            ),
        )?;
        let (model, (flag, profile), concurrency_limit) = match (rate, concurrency) {
            (Some(rate), limit) => {
                let limit = limit.filter(|_| !self.is_async).map(|(_, limit)| limit);
                (Model::Open(self.arrivals.unwrap_or(Arrivals::Even)), rate, limit)
            }
            (None, Some(concurrency)) => (Model::Closed, concurrency, None),
            (None, None) => {
                let profile = Profile::new(vec![Stage::constant(DEFAULT_CALLERS.into(), seconds)])?;
                (Model::Closed, ("--concurrency", profile), None)
            }
        };
        if model == Model::Closed {
            ensure!(
                self.arrivals.is_none() && self.max_in_flight.is_none(),
                "--arrivals and --max-in-flight need a --rate"
            );
            ensure!(
                profile.highest_level() <= MAX_CALLERS,
                "{flag} allows at most {MAX_CALLERS} callers, got {}",
                profile.highest_level()
            );
            let is_infinite_without_callers =
                |stage: &Stage| stage.seconds.is_infinite() && stage.to < 0.5;
            ensure!(
                !profile.stages().iter().any(is_infinite_without_callers),
                "{flag}: a load that ends without a caller needs a --duration"
            );
        }
        let warmup = self.warmup.unwrap_or_default();
        Ok(Load { model, profile, total, warmup, skipped_count, concurrency_limit })
    }
}

/// Returns the profile that one of three flags sets, with the flag's name. As in ghz, a schedule
/// overrides a constant level.
fn select_profile(
    seconds: f64,
    (level_flag, level): (&'static str, Option<f64>),
    (stages_flag, stages): (&'static str, &Option<Profile>),
    (schedule_flag, schedule): (&'static str, Option<Result<Vec<Stage>>>),
) -> Result<Option<(&'static str, Profile)>> {
    let constant = level.map(|level| (level_flag, Ok(vec![Stage::constant(level, seconds)])));
    match (schedule.map(|stages| (schedule_flag, stages)).or(constant), stages) {
        (Some((flag, _)), Some(_)) => {
            bail!("{flag} and {stages_flag} both set the load; remove one")
        }
        (Some((flag, stages)), None) => {
            Ok(Some((flag, stages.and_then(Profile::new).context(flag)?)))
        }
        (None, stages) => Ok(stages.clone().map(|profile| (stages_flag, profile))),
    }
}

fn parse_failure_code(name: &str) -> Result<Code> {
    let code = parse_status_code(name)?;
    ensure!(code != Code::Ok, "only a failure can be retried, got OK");
    Ok(code)
}
