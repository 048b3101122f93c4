//! Adds an implementation of `raincheck::GeneratedService` to each server that tonic generates.

use prost_build::{Service, ServiceGenerator};

pub(crate) type MethodFilter = Box<dyn Fn(&str) -> bool>;

pub(crate) struct ServerGenerator {
    pub(crate) tonic: Box<dyn ServiceGenerator>,
    pub(crate) method_filter: Option<MethodFilter>,
    /// In `OUT_DIR`.
    pub(crate) descriptor_file_name: String,
}

impl ServiceGenerator for ServerGenerator {
    fn generate(&mut self, service: Service, output: &mut String) {
        let mut code = String::new();
        self.tonic.generate(service.clone(), &mut code);
        // The server's module comes last. Its fields are private, so the implementation goes inside.
        if code.contains(&format!("pub struct {}Server<T>", service.name)) {
            let module_end = code.rfind('}').expect("a module ends with a brace");
            let implementation = self.generate_implementation(&service, &code);
            code.insert_str(module_end, &implementation);
        }
        output.push_str(&code);
    }
}

impl ServerGenerator {
    /// tonic's builder does not reveal its options, so two of them are read from `tonic_code`.
    fn generate_implementation(&self, service: &Service, tonic_code: &str) -> String {
        let has_prost_codec = tonic_code.contains("let codec = tonic_prost::ProstCodec::default()");
        let takes_arc_self = tonic_code.contains("self: std::sync::Arc<Self>");
        let receiver = if takes_arc_self { "Arc::clone(service)" } else { "service" };
        let Service { name: trait_name, package, proto_name, methods, .. } = service;
        let service_name = format!("{package}.{proto_name}");
        let unary_methods =
            methods.iter().filter(|method| !method.client_streaming && !method.server_streaming);
        let entries: String = unary_methods
            .filter_map(|method| {
                let name =
                    format!("{}/{}", service_name.trim_start_matches('.'), method.proto_name);
                let is_direct =
                    self.method_filter.as_ref().map_or(has_prost_codec, |filter| filter(&name));
                is_direct.then(|| {
                    format!(
                        r#"::raincheck::codegen::UnaryMethod::new(
                            "/{name}",
                            settings,
                            Arc::clone(&self.inner),
                            |service, request| <T as {trait_name}>::{}({receiver}, request),
                        ),"#,
                        method.name
                    )
                })
            })
            .collect();
        format!(
            r#"#[allow(deprecated)]
            impl<T: {trait_name}> ::raincheck::GeneratedService for {trait_name}Server<T> {{
                const DESCRIPTOR_SET: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/{}"));

                fn list_unary_methods(&self) -> ::std::vec::Vec<::raincheck::codegen::UnaryMethod> {{
                    let settings = ::raincheck::codegen::MessageSettings {{
                        max_request_bytes: self.max_decoding_message_size,
                        max_response_bytes: self.max_encoding_message_size,
                        compresses_responses: !self.send_compression_encodings.is_empty(),
                    }};
                    ::std::vec![{entries}]
                }}
            }}"#,
            self.descriptor_file_name
        )
    }
}
