//! The service config's JSON form.

use std::time::Duration;

use raincheck_wire::status;
use serde::Deserialize;
use serde_json::Value;
use tonic::Code;

use super::{
    policy::{HedgingPolicy, Policy, RetryPolicy, Throttling},
    service::{ConfigError, MethodConfig, ServiceConfig},
};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", expecting = "a service config")]
struct ServiceConfigJson {
    #[serde(alias = "method_config")]
    method_config: Option<Vec<MethodConfigJson>>,
    #[serde(alias = "retry_throttling")]
    retry_throttling: Option<ThrottlingJson>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", expecting = "a method config")]
struct MethodConfigJson {
    #[serde(default)]
    name: Vec<MethodNameJson>,
    #[serde(alias = "retry_policy")]
    retry_policy: Option<RetryPolicyJson>,
    #[serde(alias = "hedging_policy")]
    hedging_policy: Option<HedgingPolicyJson>,
    timeout: Option<Seconds>,
    #[serde(alias = "wait_for_ready")]
    wait_for_ready: Option<bool>,
    #[serde(alias = "max_request_message_bytes")]
    max_request_message_bytes: Option<Count>,
    #[serde(alias = "max_response_message_bytes")]
    max_response_message_bytes: Option<Count>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with a service and a method")]
struct MethodNameJson {
    service: Option<String>,
    method: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", expecting = "a retry policy")]
struct RetryPolicyJson {
    #[serde(alias = "max_attempts")]
    max_attempts: Count,
    #[serde(alias = "initial_backoff")]
    initial_backoff: Seconds,
    #[serde(alias = "max_backoff")]
    max_backoff: Seconds,
    #[serde(alias = "backoff_multiplier")]
    backoff_multiplier: Number,
    #[serde(alias = "retryable_status_codes")]
    retryable_status_codes: Vec<CodeJson>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", expecting = "a hedging policy")]
struct HedgingPolicyJson {
    #[serde(alias = "max_attempts")]
    max_attempts: Count,
    #[serde(alias = "hedging_delay")]
    hedging_delay: Option<Seconds>,
    #[serde(alias = "non_fatal_status_codes")]
    non_fatal_status_codes: Option<Vec<CodeJson>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", expecting = "a throttling policy")]
struct ThrottlingJson {
    #[serde(alias = "max_tokens")]
    max_tokens: Number,
    #[serde(alias = "token_ratio")]
    token_ratio: Number,
}

#[derive(Deserialize)]
#[serde(try_from = "Value")]
struct Seconds(Duration);

#[derive(Deserialize)]
#[serde(try_from = "Value")]
struct CodeJson(Code);

/// Protobuf's JSON mapping permits a quoted number.
#[derive(Deserialize)]
#[serde(try_from = "Value")]
struct Number(f64);

/// Protobuf's JSON mapping permits an integer with a decimal point or an exponent.
#[derive(Deserialize)]
#[serde(try_from = "Number")]
struct Count(u32);

impl TryFrom<Value> for Number {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        let number = value.as_f64().or_else(|| value.as_str()?.parse().ok());
        number
            .filter(|number| number.is_finite())
            .map(Self)
            .ok_or_else(|| format!("{value} is not a number"))
    }
}

impl TryFrom<Number> for Count {
    type Error = String;

    fn try_from(Number(number): Number) -> Result<Self, String> {
        match number as u32 {
            count if f64::from(count) == number => Ok(Self(count)),
            _ => Err(format!("{number} is not an integer from 0 to {}", u32::MAX)),
        }
    }
}

impl TryFrom<Value> for Seconds {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        let seconds = value.as_str().and_then(|text| text.strip_suffix('s')?.parse().ok());
        let duration = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        duration
            .map(Self)
            .ok_or_else(|| format!("{value} is not a duration in seconds, like \"0.25s\""))
    }
}

impl TryFrom<Value> for CodeJson {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        let code = match &value {
            Value::String(name) => status::parse_code_name(name),
            number => number
                .as_u64()
                .filter(|number| *number < status::CODE_NAMES.len() as u64)
                .map(|number| Code::from_i32(number as i32)),
        };
        let code = code.ok_or_else(|| format!("{value} is not a gRPC status code"))?;
        Ok(Self(code))
    }
}

impl ServiceConfig {
    /// Parses gRPC's JSON service config. Like other gRPC clients, it ignores unknown fields.
    pub fn from_json(json: &str) -> Result<Self, ConfigError> {
        let config = parse_service_config(json).map_err(ConfigError)?;
        config.validate().map(|()| config)
    }
}

fn parse_service_config(json: &str) -> Result<ServiceConfig, String> {
    let json = json.trim_start_matches('\u{feff}');
    let parsed: ServiceConfigJson =
        serde_json::from_str(json).map_err(|error| error.to_string())?;
    let throttling = parsed.retry_throttling.map(|ThrottlingJson { max_tokens, token_ratio }| {
        Throttling { max_tokens: max_tokens.0, token_ratio: token_ratio.0 }
    });
    let mut config = ServiceConfig { throttling, ..ServiceConfig::default() };
    for (index, mut method) in parsed.method_config.into_iter().flatten().enumerate() {
        let add_location = |message: &str| format!("methodConfig[{index}] {message}");
        let names = std::mem::take(&mut method.name);
        let method = method.into_config().map_err(add_location)?;
        for name in names {
            let name = name.into_key().map_err(add_location)?;
            if config.methods.insert(name.clone(), method.clone()).is_some() {
                return Err(add_location(&format!("repeats the name {name:?}")));
            }
        }
    }
    Ok(config)
}

impl MethodNameJson {
    fn into_key(self) -> Result<String, &'static str> {
        match (self.service.unwrap_or_default(), self.method.unwrap_or_default()) {
            (service, method) if method.is_empty() => Ok(service),
            (service, _) if service.is_empty() => Err("names a method without its service"),
            (service, method) => Ok(format!("{service}/{method}")),
        }
    }
}

impl MethodConfigJson {
    fn into_config(self) -> Result<MethodConfig, &'static str> {
        let unwrap_codes = |codes: Vec<CodeJson>| codes.into_iter().map(|code| code.0).collect();
        let policy = match (self.retry_policy, self.hedging_policy) {
            (Some(_), Some(_)) => return Err("has both a retryPolicy and a hedgingPolicy"),
            (Some(retry), None) => Some(Policy::Retry(RetryPolicy {
                max_attempts: retry.max_attempts.0,
                initial_backoff: retry.initial_backoff.0,
                max_backoff: retry.max_backoff.0,
                backoff_multiplier: retry.backoff_multiplier.0,
                retryable_codes: unwrap_codes(retry.retryable_status_codes),
            })),
            (None, Some(hedging)) => Some(Policy::Hedge(HedgingPolicy {
                max_attempts: hedging.max_attempts.0,
                delay: hedging.hedging_delay.map_or(Duration::ZERO, |delay| delay.0),
                non_fatal_codes: unwrap_codes(hedging.non_fatal_status_codes.unwrap_or_default()),
            })),
            (None, None) => None,
        };
        Ok(MethodConfig {
            policy,
            timeout: self.timeout.map(|timeout| timeout.0),
            wait_for_ready: self.wait_for_ready.unwrap_or(false),
            max_request_message_bytes: self.max_request_message_bytes.map(|count| count.0),
            max_response_message_bytes: self.max_response_message_bytes.map(|count| count.0),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const EXAMPLE: &str = r#"{
        "loadBalancingConfig": [{"round_robin": {}}],
        "methodConfig": [
            {"name": [{}], "timeout": "1.5s"},
            {"name": [{"service": "a.B"}], "hedgingPolicy": {"maxAttempts": 3}},
            {"name": [{"service": "a.B", "method": "C"}], "waitForReady": true, "retryPolicy": {
                "maxAttempts": 5, "initialBackoff": "0.05s", "maxBackoff": "1s",
                "backoffMultiplier": 2, "retryableStatusCodes": ["unavailable"]}}],
        "retryThrottling": {"maxTokens": 10, "tokenRatio": 0.1}}"#;

    #[test]
    fn only_most_specific_method_config_applies() {
        let config = ServiceConfig::from_json(EXAMPLE).unwrap();
        let exact = config.find_method_config("/a.B/C").unwrap();
        assert_eq!(exact.policy, Some(Policy::Retry(RetryPolicy::default())));
        assert_eq!((exact.wait_for_ready, exact.timeout), (true, None));
        let hedge =
            HedgingPolicy { max_attempts: 3, delay: Duration::ZERO, non_fatal_codes: vec![] };
        assert_eq!(config.find_method_config("/a.B/D").unwrap().policy, Some(Policy::Hedge(hedge)));
        assert_eq!(
            config.find_method_config("/a.X/C").unwrap().timeout,
            Some(Duration::from_millis(1500))
        );
    }

    #[test]
    fn equivalent_json_forms_parse_equally() {
        let other = format!("\u{feff}{}", EXAMPLE.replace('\n', "\r\n"))
            .replace("\"unavailable\"", "14")
            .replace(": 5,", ": \"5\",")
            .replace(": 3}", ": 3.0}")
            .replace(": 0.1}", ": \"1e-1\"}")
            .replace("retryPolicy", "retry_policy");
        assert_eq!(parse_service_config(&other), parse_service_config(EXAMPLE));
    }

    #[test]
    fn errors_name_invalid_field() {
        for (valid, invalid, expected) in [
            (
                "\"maxAttempts\": 5",
                "\"maxAttempts\": 1",
                "for a.B/C, maxAttempts must be at least 2",
            ),
            ("\"maxAttempts\": 3", "", "missing field `maxAttempts` at line 5"),
            (": 3}", ": 2.5}", "2.5 is not an integer"),
            (": 0.1}", ": \"NaN\"}", "\"NaN\" is not a number"),
            ("0.05s", "50ms", "\"50ms\" is not a duration in seconds"),
            ("0.05s", "0s", "initialBackoff must be above 0"),
            ("\"1s\"", "\"-1s\"", "\"-1s\" is not a duration in seconds"),
            ("Multiplier\": 2", "Multiplier\": 0", "backoffMultiplier must be above 0"),
            ("\"unavailable\"", "17", "17 is not a gRPC status code"),
            ("\"unavailable\"", "", "retryableStatusCodes must not be empty"),
            ("\"waitForReady\": true", "\"hedgingPolicy\": {\"maxAttempts\": 2}", "[2] has both"),
            ("[{}]", "[{\"method\": \"C\"}]", "[0] names a method without its service"),
            ("[{}]", "[{\"service\": \"a.B\"}]", "[1] repeats the name \"a.B\""),
            ("Tokens\": 10", "Tokens\": 1001", "maxTokens must be above 0 and at most 1000"),
            ("Ratio\": 0.1", "Ratio\": 0", "tokenRatio must be at least 0.001"),
        ] {
            let error = ServiceConfig::from_json(&EXAMPLE.replace(valid, invalid)).unwrap_err();
            assert!(error.to_string().contains(expected), "{error}");
        }
    }
}
