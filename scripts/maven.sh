# shellcheck shell=bash
# Java programs from Maven. Needs common.sh.

download_jars() {
    have mvn || fail "Maven is needed to download $1"
    echo "Downloading $1 into $3" >&2
    mvn --batch-mode --quiet --file "$2" -DoutputDirectory="$3" -DincludeScope=runtime \
        org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies >&2
}

# fetch_jars NAME POM FOLDER: fills FOLDER with the POM's dependencies, unless it is cached.
fetch_jars() {
    (($(java_version) >= 17)) || fail "$1 needs Java 17 or later"
    once "$3" download_jars "$@"
}
