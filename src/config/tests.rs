use std::path::Path;

use super::address::Address;
use super::*;

const URLS: &str = "[redis]\nurl = 'redis://cache'\n[postgres]\nurl = 'postgres://app@db/shop'\n";

fn read(text: &str, variables: &[(&str, &str)]) -> Result<Config, String> {
    let environment = variables.iter().map(|&(name, value)| (name.into(), value.into())).collect();
    let document = reader::Document::new(Path::new("t.toml"), text, environment);
    settings::read(&document).map_err(|error| error.to_string())
}

#[test]
fn members_keep_the_order_of_the_file() {
    let map = "[[map]]\nkey = 'u:<id>'\ntable = 'a.b'\nmode = 'read-through'\n\
               json = { z = 'id', a = 'name' }";
    let map = read(&format!("{URLS}{map}"), &[]).unwrap().maps.remove(0);
    let member = |name: &str, column: &str| Member { name: name.into(), column: column.into() };
    assert_eq!(map.shape, Shape::Json(vec![member("z", "id"), member("a", "name")]));
    assert_eq!(map.pattern, [Segment::Literal("u:".into()), Segment::Column("id".into())]);
    assert_eq!(map.origin, "t.toml:5");
}

#[test]
fn a_file_from_windows_reads_the_same() {
    let windows = format!("\u{feff}{}", URLS.replace('\n', "\r\n"));
    assert_eq!(read(&windows, &[]).unwrap(), read(URLS, &[]).unwrap());
}

#[test]
fn a_bad_map_is_reported_with_its_line_and_fix() {
    // The map starts on line 5, and each case on line 7.
    let cases = [
        ("key='u:<id>'\nmode='write-through'\nstring='a'", "t.toml:5", "add on_del"),
        ("key='u:<id>'\nmode='aside'\non_del='delete-row'", "t.toml:9", "never change a row"),
        ("key='u:<id>'\nmode='read-through'", "t.toml:5", "no shape"),
        ("key='u:<id>'\nmode='read-through'\nstring='a'\nhash=['a']", "t.toml:10", "one shape"),
        ("key='u:<id>'\nmode='read-through'\nhash=['a','a']", "t.toml:9", "twice"),
        ("key='u:<id>'\nmode='read-through'\nhash='a'", "t.toml:9", "write a list"),
        ("key='u:<id>'\nmode='aside'\nwhere='true'", "t.toml:9", "read-through maps only"),
        ("key='u:<id>'\nmode='aside'\nexpires_at_column='at'", "t.toml:9", "delete-row"),
        ("key='u:<id>'\nmode='aside'\ncache_ttl='0s'", "t.toml:9", "too short"),
        ("key='u:<id>'\nmode='aside'\nalso_evict_on=[{table='p'}]", "t.toml:9", "holds <id>"),
        ("key='u:<id>'\nmod='aside'", "t.toml:8", "unknown setting `map.mod`"),
        ("key='u'\nmode='aside'", "t.toml:7", "names no column"),
        ("key='<a><b>'\nmode='aside'", "t.toml:7", "adjacent"),
        ("key='<a>:<a>'\nmode='aside'", "t.toml:7", "twice"),
        ("key='u:<id'\nmode='aside'", "t.toml:7", "unpaired"),
        ("key='u:*'\nmode='aside'", "t.toml:7", "<name...>"),
        ("key='u:<id>:*'\nmode='aside'", "t.toml:7", "is no wildcard"),
        ("key='u:<...>'\nmode='aside'", "t.toml:7", "empty"),
        ("key='<a>:<a...>'\nmode='aside'", "t.toml:7", "twice"),
        ("key='u:<id>'\nplain_keys=['a']", "t.toml:8", "top-level"),
        ("key='throughline:<id>'\nmode='aside'", "t.toml:7", "the proxy's own"),
    ];
    for (settings, origin, words) in cases {
        let error = read(&format!("{URLS}[[map]]\ntable='t'\n{settings}"), &[]).unwrap_err();
        assert!(error.starts_with(&format!("{origin}: ")) && error.contains(words), "{error}");
    }
}

#[test]
fn variables_override_the_file_and_answer_for_their_own_errors() {
    let config = read(URLS, &[("THROUGHLINE_POSTGRES_POOL_SIZE", "3")]).unwrap();
    assert_eq!(config.postgres.pool_size, 3);
    assert_eq!(read(URLS, &[("THROUGHLINE_HTTP_LISTEN", "")]).unwrap().http_listen, None);
    let listed = read(URLS, &[("THROUGHLINE_PLAIN_KEYS", r#"["a:*"]"#)]).unwrap();
    assert!(listed.plain_keys.contains(b"a:1"));
    for variable in ["THROUGHLINE_LOCAL_CACHE_READ_LEASE", "THROUGHLINE_REDIS_TIMEOT"] {
        assert!(read(URLS, &[(variable, "1h")]).unwrap_err().starts_with(variable));
    }
}

#[test]
fn variables_that_kubernetes_injects_are_ignored() {
    let injected = [
        ("THROUGHLINE_PORT", "tcp://10.0.0.1:6380"),
        ("THROUGHLINE_SERVICE_HOST", "10.0.0.1"),
        ("THROUGHLINE_REDIS_PORT_6379_TCP_ADDR", "10.0.0.2"),
        ("THROUGHLINE_POSTGRES_SERVICE_HOST", "10.0.0.3"),
    ];
    assert_eq!(read(URLS, &injected).unwrap(), read(URLS, &[]).unwrap());
}

#[test]
fn a_secret_file_overrides_the_url_and_is_never_shown() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "redis://:hunter2@other\n").unwrap();
    let variables = [
        ("THROUGHLINE_REDIS_URL_FILE", file.path().to_str().unwrap()),
        ("THROUGHLINE_POSTGRES_URL", "postgres://app:hunter2@db/shop"),
    ];
    let config = read(URLS, &variables).unwrap();
    assert_eq!(config.redis.url.password.as_deref(), Some("hunter2"));
    assert!(!format!("{config:?}").contains("hunter2"));
    for broken in ["'redis://:hunter2/x@cache'", "'redis://:hunter2@cache", "'hunter2'"] {
        let error = read(&format!("[redis]\nurl = {broken}"), &[]).unwrap_err();
        assert!(error.starts_with("t.toml:2: ") && !error.contains("hunter2"), "{error}");
    }
}

#[test]
fn redis_urls_name_each_topology() {
    let parse = |text: &str| text.parse::<RedisUrl>().unwrap();
    let tcp = |address: &str| Address::Tcp(address.into());
    let sentinel = parse("rediss+sentinel://me:p%40ss@a,[::1]:7/main/3");
    let sentinels = vec![tcp("a:26379"), tcp("[::1]:7")];
    assert_eq!(sentinel.topology, Topology::Sentinel { sentinels, name: "main".into() });
    assert_eq!((sentinel.tls, sentinel.database), (true, 3));
    assert_eq!(sentinel.password.as_deref(), Some("p@ss"));
    let cluster = Topology::Cluster(vec![tcp("a:1"), tcp("b:6379")]);
    assert_eq!(parse("redis+cluster://a:1,b").topology, cluster);
    let unix = parse("unix:///run/r.sock?db=2");
    assert_eq!(unix.topology, Topology::Single(Address::Unix("/run/r.sock".into())));
    assert_eq!(unix.database, 2);
}

#[test]
fn postgres_urls_mean_what_they_mean_to_libpq() {
    use tokio_postgres::config::{Host, TargetSessionAttrs};

    let parse = |text: &str| text.parse::<PostgresUrl>().unwrap();
    let text = "postgresql://app:p%2F'%5C@a,b:6432/shop?sslmode=require&sslrootcert=/ca.pem";
    let managed = parse(text);
    assert_eq!(managed.parameters.get_password(), Some(&b"p/'\\"[..]));
    assert_eq!(managed.parameters.get_ports(), [5432, 6432]);
    assert_eq!(managed.ssl_mode, SslMode::VerifyCa);
    assert_eq!(managed.parameters.get_target_session_attrs(), TargetSessionAttrs::ReadWrite);
    let standbys = PostgresUrl::of_standby(text).unwrap();
    assert_eq!(standbys.parameters.get_target_session_attrs(), TargetSessionAttrs::Any);

    let socket = parse("postgres://app@:5433/?host=/run/pg").parameters;
    assert_eq!(socket.get_hosts(), [Host::Unix("/run/pg".into())]);
    assert_eq!((socket.get_ports(), socket.get_dbname()), (&[5433][..], Some("app")));
    assert_eq!(parse("postgres://app@a/b?sslrootcert=system").ssl_mode, SslMode::VerifyFull);
}
