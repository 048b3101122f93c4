//! A test's storage: a data directory or a PostgreSQL schema, depending on the engine under test.

use std::env;

use raincheck::Server;
use raincheck_store::{
    Settings, add_to,
    engine::{Embedded, Postgres},
};
use tempfile::TempDir;
use tokio::process::Command;
use tokio_postgres::{Client, NoTls};

use crate::store_process::{self, StoreProcess};

const URL_VARIABLE: &str = "RAINCHECK_TEST_POSTGRES";

pub(crate) struct Storage {
    pub(crate) directory: TempDir,
    /// The PostgreSQL URL, which selects a schema or database private to this test.
    pub(crate) url: Option<String>,
}

impl Storage {
    pub(crate) async fn new() -> Self {
        match env::var_os(URL_VARIABLE) {
            Some(_) => Self::postgres().await,
            None => Self::embedded(),
        }
    }

    pub(crate) fn embedded() -> Self {
        Self { directory: tempfile::tempdir().unwrap(), url: None }
    }

    pub(crate) async fn postgres() -> Self {
        let url = env::var(URL_VARIABLE).expect(URL_VARIABLE);
        let schema = format!("test_{}", fastrand::u64(..));
        let url = Some(format!("{url}?options=-csearch_path%3D{schema}"));
        let storage = Self { url, ..Self::embedded() };
        storage
            .connect_sql()
            .await
            .batch_execute(&format!("CREATE SCHEMA {schema}"))
            .await
            .unwrap();
        storage
    }

    /// Creates a database, for a test that changes database-wide state.
    pub(crate) async fn postgres_database() -> Self {
        let server =
            Self { url: Some(env::var(URL_VARIABLE).expect(URL_VARIABLE)), ..Self::embedded() };
        let name = format!("test_{}", fastrand::u64(..));
        server.connect_sql().await.batch_execute(&format!("CREATE DATABASE {name}")).await.unwrap();
        let url = server.url.map(|url| format!("{}/{name}", url.rsplit_once('/').unwrap().0));
        Self { url, ..server }
    }

    pub(crate) async fn connect_sql(&self) -> Client {
        let (client, driver) =
            tokio_postgres::connect(self.url.as_ref().unwrap(), NoTls).await.unwrap();
        tokio::spawn(driver);
        client
    }

    pub(crate) fn add_to(&self, server: Server, settings: Settings) -> Server {
        match &self.url {
            Some(url) => add_to(server, Postgres::connect(url).unwrap(), settings),
            None => add_to(server, Embedded::open(&self.directory).unwrap(), settings),
        }
        .unwrap()
    }

    pub(crate) fn create_command(&self) -> Command {
        match &self.url {
            Some(url) => store_process::create_command_with("--postgres", url),
            None => store_process::create_command(self.directory.path()),
        }
    }

    pub(crate) async fn start(&self) -> StoreProcess {
        StoreProcess::spawn(&mut self.create_command()).await
    }
}
