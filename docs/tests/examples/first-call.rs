include!(concat!(env!("OUT_DIR"), "/blocks/first-service-3.rust"));
