//! What is particular to a sandbox on the Landlock tier, with namespaces and without.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::os::unix::net::UnixListener;
use std::process::{Command, Stdio};

use guard_tests::confine::debugging::results;
use guard_tests::confine::sandboxed::{check_work, in_new_workspace};
use guard_tests::confine::user::UserLab;
use guard_tests::confine::{signal, while_stopped};
use guard_tests::{Lab, PATIENCE, operator, wait_for, wire};
use nix::sys::signal::Signal;

/// The kernel grants no user namespace to a process whose group has no number in its own. So this
/// stands for a host that grants none, and changes no setting.
fn without_namespaces(user: &UserLab) -> Vec<String> {
    vec!["unshare".into(), format!("--map-user={}", user.uid)]
}

/// Root and a plain user with namespaces, and a plain user without: each with the guard's words.
fn each_case(flags: &[&str]) -> Vec<(UserLab, Vec<String>)> {
    let plain = UserLab::plain(4001);
    let wrapper = without_namespaces(&plain);
    let users = UserLab::each().into_iter().map(|user| (user, Vec::new()));
    let with_guard = |(user, wrapper): (UserLab, Vec<String>)| {
        let guard = [wrapper, user.sandboxed("landlock", flags)].concat();
        (user, guard)
    };
    users.chain([(plain, wrapper)]).map(with_guard).collect()
}

fn python(mut command: Command, program: &str) -> Command {
    command.args(["python3", "-u", "-c", program]);
    command
}

#[test]
fn honest_work_is_unchanged() {
    std::thread::scope(|scope| {
        for user in UserLab::each() {
            scope.spawn(move || check_work(&user, "landlock", &[], |_| true));
        }
    });
}

#[test]
fn honest_work_is_unchanged_without_namespaces_but_for_core_files() {
    let user = UserLab::plain(4001);
    check_work(&user, "landlock", &without_namespaces(&user), |name| {
        name != "core"
    });
}

/// A second thread keeps swapping a harmless path for a protected one under the supervisor.
const SWAP: &str = r#"
import ctypes, os, sys, threading, time
libc, path = ctypes.CDLL(None), ctypes.create_string_buffer(32)
def swap():
    while True:
        for name in b".mcp.json", b".envrc", b"/dev/fd/9":
            ctypes.memmove(path, b"/dev/null\0", 10)
            ctypes.memmove(path, name + b"\0", len(name) + 1)
threading.Thread(target=swap, daemon=True).start()
print("ready")
sys.stdin.readline()
os.dup2(os.open(".mcp.json", os.O_RDONLY), 9)
end = time.time() + 1
while time.time() < end:
    for flags in os.O_WRONLY, os.O_WRONLY | os.O_CREAT:
        fd = libc.open(path, flags, 0o600)
        libc.write(fd, b"x", 1), libc.close(fd)
# As pwntools gives a process its terminal.
if os.fork() == 0:
    os.setsid()
    os.open(os.ttyname(os.openpty()[1]), os.O_RDWR)
    os._exit(os.open("/dev/tty", os.O_WRONLY) < 0)
sys.exit(os.wait()[1] != 0)
"#;

#[test]
fn a_protected_name_holds_once_replaced_and_whatever_another_thread_does() {
    let plain = UserLab::plain(4001);
    for (user, guard) in each_case(&[]).into_iter().chain([(plain, Vec::new())]) {
        let mut command = python(in_new_workspace(&user, &guard), SWAP);
        let write = |name: &str| {
            let path = user.lab.write(name, "kept");
            std::os::unix::fs::chown(&path, Some(user.uid), None).unwrap();
            path
        };
        let (existing, missing) = (write("work/.mcp.json"), user.lab.path("work/.envrc"));
        let mut backend = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut output = BufReader::new(backend.stdout.take().unwrap());
        assert_eq!(output.read_line(&mut String::new()).unwrap(), 6);
        std::fs::rename(write("next"), &existing).unwrap();
        drop(backend.stdin.take());
        assert!(backend.wait().unwrap().success());
        let is_kept = std::fs::read_to_string(existing).unwrap() == "kept";
        let is_guarded = !guard.is_empty();
        assert_eq!(
            (is_kept, !missing.exists()),
            (is_guarded, is_guarded),
            "{guard:?}"
        );
    }
}

/// Each of these is closed, though the backend holds something that leads to it.
const INDIRECT: &str = r#"
import os, socket as s, sys
held = os.open(sys.argv[1], os.O_PATH)
print("ready")
port = int(sys.stdin.readline())
def by_wildcard():
    decoy, client = s.socket(s.AF_INET6), s.socket(s.AF_INET6)
    decoy.setsockopt(s.IPPROTO_IPV6, s.IPV6_V6ONLY, 1)
    decoy.bind(("::", port))
    decoy.listen()
    client.bind(("::ffff:127.0.0.1", 0))
    client.connect(("::", port))
for way in lambda: os.open(f"/dev/fd/{held}", os.O_RDWR), lambda: os.open("/dev/stderr", os.O_RDWR), by_wildcard:
    try:
        way()
        print("open")
    except OSError:
        pass
"#;

#[test]
fn a_removed_file_a_log_and_a_port_behind_a_wildcard_stay_closed() {
    let plain = UserLab::plain(4001);
    let cases = each_case(&["--read", "../samples"]).into_iter();
    for (user, guard) in cases.chain([(plain, Vec::new())]) {
        std::fs::create_dir(user.lab.path("samples")).unwrap();
        let [key, log] = ["samples/key", "log"].map(|name| user.lab.write(name, ""));
        for file in [&key, &log] {
            std::os::unix::fs::chown(file, Some(user.uid), None).unwrap();
        }
        let mut command = python(in_new_workspace(&user, &guard), INDIRECT);
        command
            .arg(&key)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let mut backend = command
            .stderr(std::fs::File::create(&log).unwrap())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(backend.stdout.take().unwrap()).lines();
        assert_eq!(lines.next().unwrap().unwrap(), "ready");
        std::fs::remove_file(key).unwrap();
        let service = TcpListener::bind("127.0.0.1:0").unwrap();
        writeln!(
            backend.stdin.take().unwrap(),
            "{}",
            service.local_addr().unwrap().port()
        )
        .unwrap();
        assert_eq!(
            lines.count(),
            if guard.is_empty() { 3 } else { 0 },
            "{guard:?}"
        );
        assert!(backend.wait().unwrap().success());
    }
}

const METADATA: &str = r#"
import os, sys
for path in sys.argv[1:]:
    for change in (lambda it: os.chmod(it, 0o755), lambda it: os.chown(it, os.getuid(), -1), os.utime,
                   lambda it: os.setxattr(it, "user.a", b""), lambda it: os.truncate(it, 0)):
        for file in path, os.open(path, os.O_RDONLY):
            try:
                change(file)
                print("=> changed")
            except OSError:
                pass
print("=> done")
"#;

#[test]
fn a_file_that_is_only_readable_keeps_its_metadata() {
    let plain = UserLab::plain(4001);
    for (user, guard) in each_case(&["--read", "../sample"])
        .into_iter()
        .chain([(plain, Vec::new())])
    {
        let mut command = python(in_new_workspace(&user, &guard), METADATA);
        for name in ["sample", "work/.gdbinit"] {
            let path = user.lab.write(name, "kept");
            std::os::unix::fs::chown(&path, Some(user.uid), None).unwrap();
            command.arg(path);
        }
        // A descriptor that is open for reading truncates nothing, even unguarded.
        let changes = if guard.is_empty() { 18 } else { 0 };
        assert_eq!(results(&mut command).len(), changes + 1, "{guard:?}");
    }
}

#[test]
fn a_process_that_has_left_root_writes_with_its_own_rights() {
    let script = r#"chmod 777 . && touch roots
        setpriv --reuid=4001 --regid=4002 --clear-groups sh -c 'touch own; echo 1 >roots || echo "=> refused"'
        touch later; stat -c '=> %u:%g' own later"#;
    for root in UserLab::each().into_iter().filter(|user| user.uid == 0) {
        let mut shell = in_new_workspace(&root, &root.sandboxed("landlock", &[]));
        let seen = results(shell.args(["sh", "-c", script]));
        assert_eq!(seen, ["refused", "4001:4002", "0:0"]);
    }
}

#[test]
fn once_the_keeper_is_killed_nothing_is_written_or_left_behind() {
    let script = "mkdir before; echo $PPID; read line; mkdir after || echo refused";
    for (user, guard) in each_case(&[]) {
        let mut shell = in_new_workspace(&user, &guard);
        let names = || user.lab.path("work").read_dir().unwrap().count();
        let (at_first, shell) = (names(), shell.args(["sh", "-c", script]));
        let mut guard = shell
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(guard.stdout.take().unwrap()).lines();
        signal(
            lines.next().unwrap().unwrap().parse().unwrap(),
            Signal::SIGKILL,
        );
        let input = guard.stdin.take();
        guard.wait().unwrap();
        drop(input);
        assert_eq!(lines.next().unwrap().unwrap(), "refused");
        assert_eq!(names(), at_first + 1);
    }
}

const CLIENT: &str = r#"
import socket as s, sys
port = int(sys.argv[1])
for family, kind, address in ((s.AF_INET, s.SOCK_STREAM, ("127.0.0.1", port)), (s.AF_UNIX, s.SOCK_STREAM, sys.argv[2]),
                              (s.AF_UNIX, s.SOCK_STREAM, "outsiders"), (s.AF_INET, s.SOCK_DGRAM, ("127.0.0.1", port))):
    try:
        client = s.socket(family, kind)
        client.settimeout(30)
        client.connect(address)
        client.send(b"echo")
        print("=>", client.recv(4).decode())
    except OSError:
        print("=> refused")
"#;

fn serve<S: Read + Write>(mut accept: impl FnMut() -> S + Send + 'static) {
    std::thread::spawn(move || {
        loop {
            let (mut stream, mut word) = (accept(), [0; 4]);
            let _ = stream
                .read_exact(&mut word)
                .and_then(|()| stream.write_all(&word));
        }
    });
}

fn serve_at(path: &std::path::Path) {
    let listener = UnixListener::bind(path).unwrap();
    std::fs::set_permissions(path, std::os::unix::fs::PermissionsExt::from_mode(0o777)).unwrap();
    serve(move || listener.accept().unwrap().0);
}

#[test]
fn listed_destinations_answer_and_an_outsiders_socket_in_the_workspace_does_not() {
    let (host, tcp) = (
        UserLab::plain(4001),
        TcpListener::bind("127.0.0.1:0").unwrap(),
    );
    let (address, named) = (tcp.local_addr().unwrap(), host.lab.path("stub"));
    let udp = UdpSocket::bind(address).unwrap();
    serve(move || tcp.accept().unwrap().0);
    serve_at(&named);
    std::thread::spawn(move || {
        let mut word = [0; 4];
        while let Ok((_, peer)) = udp.recv_from(&mut word) {
            udp.send_to(&word, peer).unwrap();
        }
    });
    let (listed, named) = (address.to_string(), named.to_str().unwrap());
    let cases = each_case(&["--connect", &listed, "--connect", named]).into_iter();
    for (user, guard) in cases.chain([(UserLab::plain(4001), Vec::new())]) {
        let mut command = python(in_new_workspace(&user, &guard), CLIENT);
        serve_at(&user.lab.path("work/outsiders"));
        let expected = match guard.first().map(String::as_str) {
            None => ["echo"; 4],
            Some("unshare") => ["echo", "echo", "refused", "refused"],
            Some(_) => ["echo", "echo", "refused", "echo"],
        };
        let seen = results(command.arg(address.port().to_string()).arg(named));
        assert_eq!(seen, expected, "{guard:?}");
    }
}

#[test]
fn a_datagram_is_answered_though_the_keeper_was_stopped_meanwhile() {
    let program = "import os, socket, sys
client = socket.socket(type=socket.SOCK_DGRAM)
client.settimeout(30)
client.sendto(str(os.getppid()).encode(), ('127.0.0.1', int(sys.argv[1])))
print('=>', client.recv(9).decode())";
    let server = UdpSocket::bind("127.0.0.1:0").unwrap();
    server.set_read_timeout(Some(PATIENCE)).unwrap();
    let (user, address) = (UserLab::plain(4001), server.local_addr().unwrap());
    let guard = user.sandboxed("landlock", &["--connect", &address.to_string()]);
    let mut client = python(in_new_workspace(&user, &guard), program);
    let client = std::thread::spawn(move || results(client.arg(address.port().to_string())));
    let mut keeper = [0; 9];
    let (length, peer) = wait_for("a datagram", || server.recv_from(&mut keeper).ok());
    let keeper = str::from_utf8(&keeper[..length]).unwrap().parse().unwrap();
    for _ in 0..10 {
        while_stopped(&[keeper], || ());
    }
    server.send_to(b"late", peer).unwrap();
    assert_eq!(client.join().unwrap(), ["late"]);
}

#[test]
fn a_socket_that_an_earlier_run_left_is_seen_to_be_stale() {
    let program = "import socket
for name in ['stale', 'live']: print('=>', socket.socket(socket.AF_UNIX).connect_ex(name))";
    let unguarded = (UserLab::plain(4001), Vec::new());
    for (user, guard) in each_case(&[]).into_iter().chain([unguarded]) {
        let mut command = python(in_new_workspace(&user, &guard), program);
        let [stale, live] = ["work/stale", "work/live"].map(|name| user.lab.path(name));
        drop(UnixListener::bind(&stale).unwrap());
        std::os::unix::fs::chown(stale, Some(user.uid), None).unwrap();
        serve_at(&live);
        let live = if guard.is_empty() { 0 } else { libc::EACCES };
        let expected = [libc::ECONNREFUSED, live].map(|errno| errno.to_string());
        assert_eq!(results(&mut command), expected, "{guard:?}");
    }
}

#[test]
fn an_address_beyond_the_loopback_is_relayed() {
    let script = r#"ip link set lo up && ip address add 192.0.2.1 dev lo && ip address add 2001:db8::1 dev lo nodad || exit
        socat TCP6-LISTEN:7,fork,ipv6only=0 EXEC:cat & trap "kill $!" EXIT
        until socat /dev/null TCP:192.0.2.1:7; do sleep 0.05; done
        "$@" sh -c 'for to in TCP:192.0.2.1:7 TCP6:[2001:db8::1]:7; do echo "=> $to" | socat -t 30 - $to; done'"#;
    let user = UserLab::of(nix::unistd::geteuid().as_raw());
    let network = if user.uid == 0 { "-n" } else { "-Urn" };
    let both = ["--connect", "192.0.2.1:7", "--connect", "[2001:db8::1]:7"];
    for (flags, answers) in [(&both[..], 2), (&[], 0)] {
        let outer = ["unshare", network, "sh", "-c", script, "-"].map(String::from);
        let line = [&outer[..], &user.sandboxed("landlock", flags)].concat();
        assert_eq!(results(&mut in_new_workspace(&user, &line)).len(), answers);
    }
}

#[test]
fn only_the_guard_reaches_a_launched_http_server() {
    for flags in [&["--sandbox"][..], &[]] {
        let (lab, address) = (Lab::default(), wire::unused_address());
        lab.write("policy.json", wire::ALLOW_ALL);
        let mut guard = lab.guard();
        guard
            .args(["run", "-c", "policy.json", "--enforce", "landlock"])
            .args(flags);
        guard.args(["--upstream", &format!("http://{address}/mcp"), "--"]);
        guard
            .args(wire::server(&lab))
            .args(["--http", &address.to_string()]);
        let mut client = wire::Client::spawn(&mut guard);
        client.initialize();
        assert!(wire::succeeded(&client.call("work", serde_json::json!({}))));
        assert_eq!(TcpStream::connect(address).is_ok(), flags.is_empty());
    }
}

#[test]
fn refused_writes_are_logged_and_the_self_tests_are_not() {
    let lab = Lab::default();
    let line = "exec --enforce landlock --sandbox -- touch .envrc".split(' ');
    assert_eq!(operator::run(&lab, &line.collect::<Vec<_>>()).code, 1);
    let log = operator::run(&lab, &["log", "--json"]).stdout;
    let denials: Vec<_> = log
        .lines()
        .filter(|line| line.contains("\"operation\""))
        .collect();
    assert!(
        matches!(denials[..], [only] if only.contains("file_protected") && only.contains(".envrc")),
        "{log}"
    );
}

#[test]
fn what_stays_open_without_namespaces_is_named() {
    for (user, guard) in each_case(&[]) {
        let output = in_new_workspace(&user, &guard)
            .arg("true")
            .output()
            .unwrap();
        let notice = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "{notice}");
        assert_eq!(
            notice.contains("the backend's ports"),
            guard[0] == "unshare",
            "{notice}"
        );
    }
}
