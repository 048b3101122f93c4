include!(concat!(env!("OUT_DIR"), "/blocks/first-service-2.rust"));
