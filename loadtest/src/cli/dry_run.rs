//! `--dry-run`: prints requests instead of sending them.

use anyhow::Result;
use prost_reflect::DynamicMessage;
use raincheck_wire::framing::PREFIX_BYTES;

use super::output::print;
use crate::request::{MethodSelector, Workload, convert_to_json};

const DEFAULT_CALL_COUNT: u64 = 3;
const MAX_MESSAGES_PER_CALL: u64 = 100;

/// Prints the requests of each step, decoded from the exact bytes that a run would send.
pub(super) fn print_requests(
    workload: &Workload,
    seed: u64,
    call_count: Option<u64>,
) -> Result<()> {
    let mut method_selector = MethodSelector::new(workload, seed);
    for index in 0..call_count.unwrap_or(DEFAULT_CALL_COUNT) {
        let (first_index, call_seed) = method_selector.select_method(index);
        for method in &workload.methods()[first_index..] {
            for position in 0..method.messages_per_call().min(MAX_MESSAGES_PER_CALL) {
                let framed = method.build_message(call_seed.into(), position)?;
                let message =
                    DynamicMessage::decode(method.input.clone(), &framed[PREFIX_BYTES..])?;
                let data = convert_to_json(message)?;
                print(&format!("{}\n", serde_json::json!({ "call": method.name, "data": data })))?;
            }
            if !method.has_next_step {
                break;
            }
        }
    }
    Ok(())
}
