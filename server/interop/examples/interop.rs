//! `interop serve` prints its address and serves; `interop call ADDRESS` runs the cases.

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [verb] if verb == "serve" => {
            let listener = raincheck::listen("127.0.0.1:0".parse()?)?;
            println!("{}", listener.local_addr()?);
            Ok(raincheck_interop::service::serve(listener).await?)
        }
        [verb, address] if verb == "call" => raincheck_interop::cases::run(address).await,
        _ => Err("usage: interop serve | interop call ADDRESS".into()),
    }
}
