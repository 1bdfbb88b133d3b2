# What agents do all day, on the projects of prepare.sh: sh jobs.sh NAME
set -eux

job_git() {
    cd /work/git
    git mv src/email lib
    git commit --quiet --message moved
    git switch --quiet --create side HEAD~1
    echo '# changed' >>src/email/utils.py
    git commit --quiet --all --message changed
    git rebase --quiet main
    grep --quiet '# changed' lib/utils.py
    git worktree add --quiet ../tree main
    git worktree move ../tree ../moved
    git gc --quiet --prune=now
    git clone --quiet . ../clone
    mv /work/git /work/renamed
    cd /work/renamed
    git fsck --strict
    test -z "$(git status --porcelain)"
}

job_npm() {
    cd /work/npm/app
    test "$(npm test --silent)" = 1
    npm install --offline --no-audit ../packages/2.tgz
    test "$(npm test --silent)" = 2
    npm ci --offline --no-audit
    node -e 'fs.renameSync("../packages", "../moved"); fs.cpSync("/etc/apt", "/tmp/apt", {recursive: true})'
    node -e 'fs.cpSync("/etc/hosts", "/etc/hosts.old"); fs.cpSync("/etc/passwd", "/etc/hosts.old")'
}

job_cargo() {
    cd /work/cargo
    echo 'pub fn added() {}' >>src/lib.rs
    cargo test --offline --lib
    cargo clean
    test ! -e target
}

job_apt() {
    apt-get --yes install /work/apt/2.deb
    test "$(ls /opt/sample | xargs)" = '2 version'
    apt-get --yes purge sample
    test ! -e /opt/sample
    useradd --create-home added
    usermod --move-home --home /home/moved added
    su added -c 'touch ~/file'
}

job_uv() {
    uv pip install --offline --python /work/uv --reinstall /usr/share/python-wheels/*.whl
    /work/uv/bin/python -m pip uninstall --yes wheel
    uv venv --python /usr/bin/python3 /work/fresh
    uv pip install --offline --python /work/fresh /usr/share/python-wheels/wheel-*.whl
    /work/fresh/bin/wheel version
}

job_redis() {
    until_it_says() { for _ in $(seq 600); do redis-cli $2 | grep --quiet "$1" && return; sleep 0.1; done; false; }
    start() { su redis -s /bin/sh -c 'redis-server --dir /var/lib/redis --appendonly yes --daemonize yes'; }
    start
    until_it_says PONG ping
    redis-benchmark -q -n 2000 -t set,lpush
    redis-cli set kept yes
    redis-cli bgrewriteaof
    until_it_says aof_rewrite_in_progress:0 'info persistence'
    redis-cli shutdown save
    start
    until_it_says yes 'get kept'
    redis-cli shutdown
}

job_postgresql() {
    cd /
    pg_renamecluster 15 main moved
    pg_ctlcluster 15 moved start
    su postgres -c 'createdb bench && pgbench --quiet --initialize bench && pgbench -c 4 -t 50 bench'
    pg_ctlcluster 15 moved restart --mode immediate
    test "$(su postgres -c "psql -At bench -c 'select count(*) from pgbench_history'")" = 200
    pg_ctlcluster 15 moved stop
}

"job_$1"
