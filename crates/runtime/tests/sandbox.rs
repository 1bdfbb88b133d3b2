//! The runtime by itself, on the real kernel. tests/ at the top covers it through the SDK.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use sandlot_runtime::{
    Backend, Container, ContainerSpec, Error, Exit, Limits, Mount, ProcessSpec, Runtime,
    RuntimeConfig, RuntimeOptions, Sandbox, SandboxSpec, SpawnError, TerminalSize,
};
use tempfile::TempDir;

struct Fixture {
    runtime: Runtime,
    sandbox: Sandbox,
    folder: TempDir,
}

impl Fixture {
    async fn new(limits: Limits) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let bin = folder.path().join("root/bin");
        fs::create_dir_all(&bin).unwrap();
        fs::copy("/bin/busybox", bin.join("busybox")).expect("busybox-static is installed");
        for name in ["sh", "cat", "dd", "sleep", "stty"] {
            symlink("busybox", bin.join(name)).unwrap();
        }
        let config = RuntimeConfig {
            name: format!("test{}", folder.path().file_name().unwrap().display()),
            scratch: folder.path().join("scratch"),
            cgroup_parent: None,
            options: RuntimeOptions::default(),
        };
        let runtime = Runtime::start(config).await.unwrap();
        let spec = SandboxSpec {
            name: "test".to_owned(),
            limits,
            container: busybox(&folder),
            backend: Backend::Container,
        };
        Self {
            sandbox: runtime.create_sandbox(spec).await.unwrap(),
            runtime,
            folder,
        }
    }

    async fn finish(self) {
        self.sandbox.destroy().await;
        self.runtime.shutdown().await;
        assert!(!self.folder.path().join("scratch").exists());
    }
}

fn busybox(folder: &TempDir) -> ContainerSpec {
    ContainerSpec {
        layers: vec![folder.path().join("root")],
        hostname: "box".to_owned(),
        files: vec![("/etc/note".to_owned(), b"added\n".to_vec())],
        ..ContainerSpec::default()
    }
}

fn shell(script: &str) -> ProcessSpec {
    ProcessSpec {
        argv: ["sh", "-c", script].map(String::from).into(),
        ..ProcessSpec::default()
    }
}

async fn run(container: &Container, process: ProcessSpec) -> (Exit, String) {
    let process = container.spawn(process).await.unwrap();
    let exit = process.handle.wait().await;
    let mut output = Vec::new();
    // A terminal's output ends with an error.
    let _ = File::from(process.stdout).read_to_end(&mut output);
    (exit, String::from_utf8(output).unwrap())
}

#[tokio::test]
async fn processes_run_end_and_fail_to_start() {
    let fixture = Fixture::new(Limits::default()).await;
    let main = fixture.sandbox.main();
    assert!(main.take_sockets().is_ok());

    let ended = run(main, shell("cat /etc/note >/dev/stdout; exit 3")).await;
    assert_eq!(ended, (Exit::Code(3), "added\n".to_owned()));

    let mut on_terminal = shell("stty size");
    on_terminal.terminal = Some(TerminalSize { rows: 7, cols: 9 });
    assert_eq!(run(main, on_terminal).await.1, "7 9\r\n");

    let only_workdir = ProcessSpec {
        workdir: "/new/folder".to_owned(),
        create_workdir: true,
        ..ProcessSpec::default()
    };
    let refused = main.spawn(only_workdir).await;
    assert!(matches!(refused, Err(SpawnError::NotFound)));
    assert_eq!(run(main, shell("cd /new/folder")).await.0, Exit::Code(0));

    let signalled = main.spawn(shell("sleep 60")).await.unwrap().handle;
    signalled.signal_group(15).await;
    assert_eq!(signalled.wait().await, Exit::Signal(15));

    let bystander = main.spawn(shell("sleep 60")).await.unwrap().handle;
    fixture.sandbox.kill().await;
    assert_eq!(bystander.wait().await, Exit::ContainerGone);
    assert!(matches!(main.spawn(shell("")).await, Err(SpawnError::Gone)));
    fixture.finish().await;
}

#[tokio::test]
async fn mounts_come_and_go_unless_they_are_in_use() {
    let fixture = Fixture::new(Limits::default()).await;
    let main = fixture.sandbox.main();
    let mount = Mount {
        target: "/data/in".to_owned(),
        layers: Vec::<PathBuf>::new(),
        read_only: false,
        guarded: false,
        refuse_hard_links: false,
    };
    main.mount(mount).await.unwrap();
    run(main, shell("echo written >/data/in/file")).await;
    assert!(
        main.mount_changes("/data/in/")
            .unwrap()
            .join("file")
            .exists()
    );

    let archive = fixture.folder.path().join("out.tar");
    let sink = File::create(&archive).unwrap().into();
    main.export("/data/in", sink).await.unwrap();
    assert!(fs::read_to_string(archive).unwrap().contains("written"));

    let mut inside = shell("exec sleep 60");
    inside.workdir = "/data/in".to_owned();
    let user = main.spawn(inside).await.unwrap().handle;
    assert!(matches!(
        main.unmount("/data/in").await,
        Err(Error::Busy(_))
    ));
    user.signal_group(9).await;
    user.wait().await;
    main.unmount("/data/in").await.unwrap();
    assert_eq!(run(main, shell("cat /data/in/file")).await.0, Exit::Code(1));
    let again = main.unmount("/data/in").await;
    assert!(matches!(again, Err(Error::NotMounted(_))));
    fixture.finish().await;
}

#[tokio::test]
async fn no_write_lands_beneath_guarded_mounts_while_they_are_replaced() {
    let fixture = Fixture::new(Limits::default()).await;
    let main = fixture.sandbox.main();
    let mount = |target: &str| Mount {
        target: target.to_owned(),
        layers: Vec::new(),
        read_only: false,
        guarded: true,
        refuse_hard_links: false,
    };
    let writable = async || {
        let script = "for at in /a /a/b /a/b/c; do (>$at/file) 2>&- && echo -n $at,; done";
        run(main, shell(script)).await.1
    };
    for _ in 0..2 {
        let steps = [
            ("/a", "/a,"),
            ("/a/b", "/a,/a/b,"),
            ("/a/b/c", "/a,/a/b,/a/b/c,"),
        ];
        for (target, expected) in steps {
            main.mount(mount(target)).await.unwrap();
            assert_eq!(writable().await, expected);
        }
        main.unmount("/a/b/c").await.unwrap();
        main.unmount("/a/b").await.unwrap();

        let mut inside = shell("exec sleep 60");
        inside.workdir = "/a".to_owned();
        let user = main.spawn(inside).await.unwrap().handle;
        assert!(matches!(main.unmount("/a").await, Err(Error::Busy(_))));
        assert_eq!(writable().await, "/a,");
        user.signal_group(9).await;
        user.wait().await;

        main.unmount("/a").await.unwrap();
        assert_eq!(writable().await, "");
    }
    fixture.finish().await;
}

#[tokio::test]
async fn only_a_mount_that_is_asked_to_refuses_hard_links() {
    let fixture = Fixture::new(Limits::default()).await;
    let mut spec = busybox(&fixture.folder);
    spec.mounts = Vec::from(
        [("/plain", false), ("/strict", true)].map(|(target, refuse)| Mount {
            target: target.to_owned(),
            refuse_hard_links: refuse,
            ..Mount::default()
        }),
    );
    let container = fixture.sandbox.add_container(spec);
    let script = "for at in / /plain /strict; do cd $at; >a; busybox ln a b 2>&1; done";
    let said = run(&container.await.unwrap(), shell(script)).await.1;
    assert_eq!(said, "ln: b: Operation not permitted\n");
    fixture.finish().await;
}

#[tokio::test]
async fn a_second_container_has_its_own_network_and_files() {
    let fixture = Fixture::new(Limits::default()).await;
    let (main, spec) = (fixture.sandbox.main(), busybox(&fixture.folder));
    let second = fixture.sandbox.add_container(spec).await.unwrap();

    let network = || shell("busybox readlink /proc/self/ns/net");
    assert_ne!(run(main, network()).await, run(&second, network()).await);
    assert_eq!(run(main, shell(">/mine")).await.0, Exit::Code(0));
    assert_eq!(run(&second, shell("cat /mine")).await.0, Exit::Code(1));

    second.kill().await;
    assert_eq!(run(main, shell("cat /mine")).await.0, Exit::Code(0));
    fixture.finish().await;
}

#[tokio::test]
async fn a_disk_fills_up() {
    let limits = Limits {
        disk_bytes: Some(8 << 20),
        ..Limits::default()
    };
    let fixture = Fixture::new(limits).await;
    let write = |count| shell(&format!("dd if=/dev/zero of=/f bs=1M count={count} 2>&1"));
    let main = fixture.sandbox.main();
    assert_eq!(run(main, write(4)).await.0, Exit::Code(0));
    assert!(run(main, write(16)).await.1.contains("No space left"));
    fixture.finish().await;
}

#[tokio::test]
async fn too_many_layers_and_too_small_a_disk_are_refused() {
    let fixture = Fixture::new(Limits::default()).await;
    let mut container = busybox(&fixture.folder);
    for number in 1..498 {
        let layer = fixture.folder.path().join(number.to_string());
        fs::create_dir(&layer).unwrap();
        container.layers.push(layer);
    }
    let tallest = fixture.sandbox.add_container(container.clone()).await;
    assert_eq!(run(&tallest.unwrap(), shell("")).await.0, Exit::Code(0));
    container.layers.push(fixture.folder.path().to_owned());
    let too_tall = fixture.sandbox.add_container(container).await;
    assert!(matches!(too_tall, Err(Error::Invalid(_))));

    let spec = SandboxSpec {
        name: "small".to_owned(),
        limits: Limits {
            disk_bytes: Some((1 << 20) - 1),
            ..Limits::default()
        },
        container: busybox(&fixture.folder),
        backend: Backend::Container,
    };
    let too_small = fixture.runtime.create_sandbox(spec).await;
    assert!(matches!(too_small, Err(Error::Invalid(_))));
    fixture.finish().await;
}
