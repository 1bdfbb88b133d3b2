use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::openings::Opening;
use super::*;

const DAEMON_PORT: u16 = 7000;
const METADATA: [&str; 5] = [
    "169.254.169.254",
    "169.254.170.2",
    "100.100.100.200",
    "168.63.129.16",
    "192.0.0.192",
];

fn own() -> Vec<Ipv4Net> {
    vec![
        "192.168.1.5/32".parse().unwrap(),
        "198.51.100.1/32".parse().unwrap(),
    ]
}

fn policy(egress: Egress) -> Policy {
    Policy {
        flags: Flags {
            daemon_port: DAEMON_PORT,
            ..Flags::default()
        },
        egress,
        ..Policy::default()
    }
}

fn only(cidrs: &[&str], domains: &[&str]) -> Egress {
    Egress::Only(Allowlist::parse(cidrs, domains).unwrap())
}

fn decide(policy: &Policy, target: &str) -> Verdict {
    policy.decide(target.parse().unwrap(), None, &own())
}

fn allows(policy: &Policy, target: &str) -> bool {
    matches!(decide(policy, target), Verdict::Allow { .. })
}

#[test]
fn by_default_exactly_the_public_addresses_are_open() {
    let policy = policy(Egress::Open);
    let open = "1.0.0.0 9.255.255.255 11.0.0.0 100.63.255.255 100.128.0.0 172.15.255.255 172.32.0.0 \
                192.0.2.10 198.18.0.1 198.51.100.2 203.0.113.9 223.255.255.255 240.0.0.1 [::ffff:192.0.2.10]";
    let closed = "0.0.0.0 0.1.2.3 10.0.0.0 10.255.255.255 100.64.0.0 100.127.255.255 127.0.0.1 127.77.0.1 \
                  169.254.0.1 172.16.0.0 172.31.255.255 192.168.0.1 198.51.100.1 224.0.0.1 239.255.255.255 \
                  255.255.255.255 [::1] [::ffff:127.0.0.1] [fd00:ec2::254] [64:ff9b::a9fe:a9fe] [2001:db8::1]";
    for address in open.split_whitespace() {
        assert!(allows(&policy, &format!("{address}:80")), "{address}");
    }
    for address in closed.split_whitespace() {
        assert!(!allows(&policy, &format!("{address}:80")), "{address}");
    }
}

#[test]
fn builds_reach_private_ranges_and_of_the_host_only_its_mirrors() {
    let mut policy = policy(Egress::Build);
    policy.mirrors = vec![
        SocketAddrV4::new(HOST_ALIAS, 3128),
        "192.168.1.5:3142".parse().unwrap(),
    ];
    for target in [
        "10.1.2.3:80",
        "100.64.0.1:80",
        "169.254.77.2:3128",
        "192.168.1.5:3142",
    ] {
        assert!(allows(&policy, target), "{target}");
    }
    for target in ["192.168.1.5:3128", "169.254.77.2:3142", "127.0.0.1:3128"] {
        assert!(!allows(&policy, target), "{target}");
    }
    policy.flags.offline = true;
    assert_eq!(
        decide(&policy, "169.254.77.2:3128"),
        Verdict::Deny(Rule::OFFLINE)
    );
}

#[test]
fn a_containers_build_reaches_no_private_address_but_the_mirrors() {
    let mut policy = policy(Egress::RestrictedBuild);
    policy.mirrors = vec!["10.1.2.3:443".parse().unwrap()];
    assert!(allows(&policy, "10.1.2.3:443") && allows(&policy, "192.0.2.10:80"));
    assert!(!allows(&policy, "10.1.2.3:22") && !allows(&policy, "10.1.2.4:443"));
    policy.flags.share_mirrors = true;
    assert!(allows(&policy, "10.1.2.4:443"));
}

#[test]
fn a_tunnel_is_open_only_to_its_group_and_an_endpoint_to_all_whose_rules_allow() {
    let target = "127.77.0.1:443".parse().unwrap();
    let passes = |policy: &Policy, publication: &Publication| {
        let verdict = policy.decide_published(target, Some(publication));
        matches!(verdict, Verdict::Allow { .. })
    };
    let tunnel = |group: Option<&str>| Publication::Tunnel {
        open_to: group.map(str::to_owned),
    };
    let mut function = policy(Egress::Open);
    function.flags.offline = true;
    function.tunnel_group = TunnelGroup::Client("a".into());
    assert!(passes(&function, &tunnel(Some("a"))));
    assert!(!passes(&function, &tunnel(Some("b"))) && !passes(&function, &tunnel(None)));

    let endpoint = Publication::Endpoint {
        name: "app.modal.run".into(),
    };
    assert!(passes(&function, &endpoint));
    assert!(passes(&policy(only(&[], &["*.modal.run"])), &endpoint));
    assert!(!passes(&policy(only(&[], &["example.com"])), &endpoint));
    assert!(!passes(&policy(Egress::Blocked), &endpoint));
}

#[test]
fn allow_host_dials_loopback_even_offline() {
    let mut policy = policy(Egress::Open);
    policy.flags.allow_host = vec![5432];
    policy.flags.offline = true;
    let dial = "127.0.0.1:5432".parse().unwrap();
    assert_eq!(
        decide(&policy, "169.254.77.2:5432"),
        Verdict::Allow {
            dial,
            rule: Rule::AllowHost(5432)
        }
    );
    assert!(!allows(&policy, "169.254.77.2:5433") && !allows(&policy, "192.168.1.5:5432"));
    assert_eq!(policy.lookup("example.com", false), Err(Rule::OFFLINE));
}

#[test]
fn wildcards_match_at_any_depth_but_only_on_label_boundaries() {
    let policy = policy(only(&[], &["*.Example.com", "exact.org"]));
    for name in [
        "example.com",
        "a.example.com",
        "a.b.example.com",
        "exact.org",
    ] {
        assert_eq!(policy.may_dial_by_name(name), Ok(()), "{name}");
    }
    for name in [
        "badexample.com",
        "a.example.com.evil.net",
        "a.exact.org",
        "",
    ] {
        assert_eq!(policy.may_dial_by_name(name), Err(Rule::UNLISTED), "{name}");
    }
    assert_eq!(decide(&policy, "192.0.2.1:443"), Verdict::NeedsName);
    assert_eq!(
        decide(&policy, "192.0.2.1:80"),
        Verdict::Deny(Rule::UNLISTED)
    );
}

#[test]
fn only_routes_filter_dns() {
    let list = Allowlist::parse(&["192.0.2.0/24"], &["example.com"]).unwrap();
    assert_eq!(
        policy(Egress::Only(list.clone())).lookup("other.com", false),
        Ok(Lookup::Host)
    );
    let routes = policy(Egress::Only(list.into_routes()));
    assert_eq!(
        (
            routes.lookup("example.com", false),
            routes.lookup("other.com", false)
        ),
        (Ok(Lookup::Host), Err(Rule::UNLISTED))
    );
}

#[test]
fn bad_entries_are_refused_by_name() {
    let none: [&str; 0] = [];
    for cidr in [
        "",
        "nope",
        "10.0.0.0/33",
        "10.0.0/8",
        "::/0",
        "::ffff:10.0.0.0/104",
    ] {
        let message = Allowlist::parse(&[cidr], &none).unwrap_err().to_string();
        assert!(
            message.starts_with(&format!("Invalid CIDR: {cidr}")),
            "{message}"
        );
    }
    for domain in [
        "",
        "com",
        "*.",
        "a..b",
        "a.*.b",
        "*a.com",
        "-a.com",
        "https://a.com",
        "a.com:443",
        "a.com.",
    ] {
        let message = Allowlist::parse(&none, &[domain]).unwrap_err().to_string();
        assert!(
            message.starts_with(&format!("Invalid domain: {domain}")),
            "{message}"
        );
    }
}

#[test]
fn allow_net_is_of_use_only_over_a_private_range() {
    let useful = |range: &str| ranges::can_be_opened(&range.parse().unwrap());
    assert!(useful("10.1.0.0/16") && useful("0.0.0.0/0"));
    assert!(!useful("169.254.0.0/16") && !useful("127.0.0.0/8") && !useful("100.100.100.200/32"));
}

/// Addresses at and beside the edges that matter, where uniform ones would never land.
fn address() -> impl Strategy<Value = Ipv4Addr> {
    let mut edges = vec![HOST_ALIAS, RESOLVER, Ipv4Addr::new(192, 0, 2, 0)];
    for range in ranges::RESERVED
        .iter()
        .map(|(range, _)| *range)
        .chain(own())
        .chain([TUNNELS, ENDPOINTS, PLACEHOLDERS])
    {
        edges.extend([range.network(), range.broadcast()]);
    }
    (prop::sample::select(edges), -1..=1)
        .prop_map(|(edge, step)| u32::from(edge).wrapping_add_signed(step).into())
}

fn port() -> impl Strategy<Value = u16> {
    prop::sample::select(vec![
        0,
        52,
        53,
        54,
        80,
        442,
        443,
        444,
        DAEMON_PORT,
        u16::MAX,
    ])
}

fn some_ranges() -> impl Strategy<Value = Vec<Ipv4Net>> {
    let range = (address(), 0..=32u8)
        .prop_map(|(address, prefix)| Ipv4Net::new_assert(address, prefix).trunc());
    prop::collection::vec(range, 0..4)
}

fn target() -> impl Strategy<Value = SocketAddrV4> {
    (address(), port()).prop_map(|(address, port)| SocketAddrV4::new(address, port))
}

prop_compose! {
    fn any_policy()(
        kind in 0..7,
        listed in some_ranges(),
        allow_net in some_ranges(),
        allow_host in prop::collection::vec(port(), 0..3),
        mirrors in prop::collection::vec(target(), 0..4),
        share_mirrors: bool,
        is_on_bridge: bool,
        has_mocks: bool,
        mode in prop::sample::select(vec![Mode::Live, Mode::Live, Mode::Record, Mode::Replay]),
        tunnel_group in prop::sample::select(vec![TunnelGroup::None, TunnelGroup::Client("a".into())]),
        offline in prop::bool::weighted(0.2),
    ) -> Policy {
        let listed: Vec<_> = listed.iter().map(Ipv4Net::to_string).collect();
        let egress = match kind {
            0 => Egress::Open,
            1 => Egress::Blocked,
            2 => Egress::Build,
            6 => Egress::RestrictedBuild,
            _ => Egress::Only(Allowlist::parse(&listed, &["*"][..usize::from(kind > 3)]).unwrap()),
        };
        Policy { flags: Flags { daemon_port: DAEMON_PORT, allow_host, allow_net, share_mirrors, offline, mode }, egress, mirrors, tunnel_group, is_on_bridge, has_mocks }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(5), ..ProptestConfig::default() })]

    #[test]
    fn nothing_opens_a_metadata_address(mut policy in any_policy(), port in port(), name in prop::option::of(Just("a.com"))) {
        for address in METADATA.map(|address| address.parse::<Ipv4Addr>().unwrap()) {
            policy.mirrors.push(SocketAddrV4::new(address, port));
            for form in [IpAddr::V4(address), IpAddr::V6(address.to_ipv6_mapped())] {
                prop_assert!(matches!(policy.decide((form, port).into(), name, &own()), Verdict::Deny(_)));
            }
        }
    }

    #[test]
    fn nothing_opens_the_daemons_port(mut policy in any_policy()) {
        policy.flags.allow_host.push(DAEMON_PORT);
        for address in [HOST_ALIAS, Ipv4Addr::LOCALHOST, Ipv4Addr::UNSPECIFIED, own()[0].addr(), own()[1].addr()] {
            policy.mirrors.push(SocketAddrV4::new(address, DAEMON_PORT));
            prop_assert!(matches!(policy.decide((address, DAEMON_PORT).into(), None, &own()), Verdict::Deny(_)));
        }
    }

    #[test]
    fn a_replay_dials_nothing_but_opened_ports_of_loopback(mut policy in any_policy(), targets in prop::collection::vec(target(), 50)) {
        policy.flags.mode = Mode::Replay;
        prop_assert_ne!(policy.lookup("a.com", false), Ok(Lookup::Host));
        for target in targets {
            if let Verdict::Allow { dial, .. } | Verdict::Intercept { dial: Some(dial), .. } = policy.decide(target.into(), Some("a.com"), &own()) {
                prop_assert!(dial.ip().is_loopback() && policy.flags.allow_host.contains(&dial.port()), "{target}");
            }
        }
    }

    #[test]
    fn an_allowlist_holds_what_any_of_its_ranges_does(ranges in some_ranges(), address in address()) {
        let cidrs: Vec<_> = ranges.iter().map(Ipv4Net::to_string).collect();
        let list = Allowlist::parse(&cidrs, &[""; 0]).unwrap();
        let holding = ranges.into_iter().filter(|range| range.contains(&address));
        prop_assert_eq!(list.range_of(address), holding.min_by_key(Ipv4Net::prefix_len));
    }

    #[test]
    fn an_allowlist_only_narrows(policy in any_policy(), targets in prop::collection::vec(target(), 50)) {
        let open = Policy { egress: Egress::Open, ..policy.clone() };
        for target in targets.into_iter().filter(|_| !matches!(policy.egress, Egress::Build | Egress::RestrictedBuild)) {
            let passes = |policy: &Policy| matches!(policy.decide(target.into(), Some("a.com"), &own()).outcome(), Some((true, _)));
            prop_assert!(!passes(&policy) || passes(&open), "{target}");
        }
    }

    #[test]
    fn the_kernels_openings_are_exactly_what_the_policy_does_not_deny(
        policy in any_policy(),
        targets in prop::collection::vec(target(), 100),
    ) {
        let openings = openings(&policy, &own());
        for target in targets.iter().chain(&policy.mirrors) {
            let is_open = openings.iter().any(|Opening { addresses, ports }| {
                addresses.contains(&target.ip().to_bits()) && ports.as_ref().is_none_or(|ports| ports.contains(&target.port()))
            });
            let is_denied = matches!(policy.decide((*target).into(), None, &own()), Verdict::Deny(_));
            prop_assert_ne!(is_open, is_denied, "{}", target);
        }
    }
}
