/// The exit code of the process.
#[derive(Clone, Copy)]
pub(super) enum Exit {
    Success = 0,
    ThresholdFailed = 1,
    SetupError = 2,
    InvalidRun = 3,
    Interrupted = 130,
}
