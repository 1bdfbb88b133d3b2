# Makes the projects that jobs.sh works on. They lie in the image, as an eval's repository does.
set -eu
mkdir /work
useradd --user-group pjdfstest
useradd --user-group tests
git config --system user.name Test
git config --system user.email test@example.invalid
git config --system init.defaultBranch main

git init --quiet /work/git
cd /work/git
mkdir src
cp -r /usr/lib/python3.11/email /usr/lib/python3.11/json src
git add .
git commit --quiet --message first

mkdir -p /work/npm/packages /work/npm/app /work/apt
for version in 1 2; do
    cd /work/npm/packages
    mkdir -p $version/lib
    echo "{\"name\": \"dependency\", \"version\": \"$version.0.0\", \"main\": \"lib\"}" >$version/package.json
    echo "module.exports = $version" >$version/lib/index.js
    tar -czf $version.tgz $version

    cd /work/apt
    mkdir -p $version/DEBIAN $version/opt/sample/$version
    echo $version >$version/opt/sample/version
    printf 'Package: sample\nVersion: %s\nArchitecture: all\nMaintainer: Test\nDescription: a sample\n' \
        $version >$version/DEBIAN/control
    dpkg-deb --build $version $version.deb
done >/dev/null
dpkg --install /work/apt/1.deb >/dev/null

cd /work/npm/app
echo '{"scripts": {"test": "node -p \"require(process.argv[1])\" dependency"}}' >package.json
npm install --offline --silent --no-audit ../packages/1.tgz

cd /work
cargo new --quiet --lib --vcs none cargo --name sample
(cd cargo && cargo build --quiet --offline)

uv venv --quiet --python /usr/bin/python3 /work/uv
uv pip install --quiet --offline --python /work/uv /usr/share/python-wheels/wheel-*.whl
