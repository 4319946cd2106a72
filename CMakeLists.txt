# Builds and installs the same files as the Makefile, into the server that PG_CONFIG names.
cmake_minimum_required(VERSION 3.19)

file(STRINGS control/pg_outbox.control version REGEX "^default_version")
string(REGEX MATCH "[0-9.]+" version "${version}")
project(pg_outbox VERSION ${version} LANGUAGES CXX)

option(PG_OUTBOX_TESTS "Build the unit tests, if GoogleTest is there" ON)
option(PG_OUTBOX_FUZZ "Instrument everything and build the libFuzzer targets (needs clang)" OFF)

find_program(PG_CONFIG pg_config REQUIRED)
foreach(folder bindir includedir includedir-server libdir pkglibdir sharedir)
  execute_process(COMMAND ${PG_CONFIG} --${folder} OUTPUT_VARIABLE pg_${folder}
                  OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
endforeach()
if(NOT EXISTS ${pg_includedir-server}/postgres.h)
  message(FATAL_ERROR "${PG_CONFIG} leads to no server headers: install postgresql-server-dev-NN, or set PG_CONFIG")
endif()

find_package(CURL REQUIRED)
find_package(nlohmann_json 3 REQUIRED)
find_package(OpenSSL REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(protobuf REQUIRED IMPORTED_TARGET protobuf)
pkg_check_modules(client_libraries REQUIRED IMPORTED_TARGET cpp-httplib yaml-cpp)
find_package(Threads REQUIRED)
find_package(ZLIB REQUIRED)
find_library(RDKAFKA rdkafka REQUIRED)
# The client uses the server's own libpq. One that scripts/find-server unpacked is in a folder of its own.
find_library(LIBPQ NAMES libpq.so.5 pq HINTS ${pg_pkglibdir}/libpq ${pg_libdir} REQUIRED)
find_program(CMAKE_CXX_COMPILER_LAUNCHER ccache)
if(NOT CMAKE_CXX_COMPILER_LAUNCHER)
  unset(CMAKE_CXX_COMPILER_LAUNCHER CACHE)
endif()

if(NOT CMAKE_BUILD_TYPE AND NOT PG_OUTBOX_FUZZ)
  set(CMAKE_BUILD_TYPE RelWithDebInfo)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
include_directories(.)
link_libraries(nlohmann_json::nlohmann_json OpenSSL::Crypto)
add_compile_definitions(PG_OUTBOX_VERSION="${PROJECT_VERSION}")
add_compile_options(-Wall -Wextra -fwrapv -fno-strict-aliasing -fno-omit-frame-pointer -fstack-protector-strong)
add_link_options(LINKER:--as-needed,-z,relro,-z,now)
if(PG_OUTBOX_FUZZ)
  add_compile_options(-gline-tables-only -fsanitize=address,undefined,fuzzer-no-link -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

file(GLOB common_sources CONFIGURE_DEPENDS common/*.cpp)
file(GLOB portable_sources CONFIGURE_DEPENDS
     decoder/event.cpp decoder/event_types.cpp decoder/topic.cpp
     decoder/format*.cpp decoder/formats/*.cpp bgworker/settled.cpp bgworker/window.cpp)
file(GLOB server_sources CONFIGURE_DEPENDS pg/*.cpp extension/*.cpp decoder/*.cpp bgworker/*.cpp)
file(GLOB sender_sources CONFIGURE_DEPENDS bgworker/sender/*.cpp bgworker/sender/sinks/*.cpp)
file(GLOB_RECURSE client_sources CONFIGURE_DEPENDS cli/*.cpp)
list(REMOVE_ITEM server_sources ${portable_sources})
list(FILTER sender_sources EXCLUDE REGEX "/main\\.cpp$")
list(FILTER client_sources EXCLUDE REGEX "/main\\.cpp$")

add_library(common STATIC ${common_sources})
add_library(portable STATIC ${portable_sources})
target_link_libraries(portable PUBLIC common)
add_library(sender STATIC ${sender_sources})
target_link_libraries(sender PUBLIC common ${RDKAFKA} CURL::libcurl PkgConfig::protobuf ZLIB::ZLIB Threads::Threads)

add_executable(pg_outbox_sender bgworker/sender/main.cpp)
# librdkafka allocates six times a message. Where mimalloc is installed, it replaces malloc in the sender.
find_library(MIMALLOC mimalloc)
if(MIMALLOC AND NOT PG_OUTBOX_FUZZ)
  target_link_libraries(pg_outbox_sender PRIVATE ${MIMALLOC})
endif()
target_link_libraries(pg_outbox_sender PRIVATE sender)

add_library(cli STATIC ${client_sources})
target_link_libraries(cli PUBLIC ${LIBPQ} common PkgConfig::client_libraries Threads::Threads)
# A libpq in its own prefix may need the newer OpenSSL beside it, which the RPATH finds at run time.
target_link_options(cli PUBLIC LINKER:--allow-shlib-undefined)
target_compile_options(cli PRIVATE -idirafter${pg_includedir} -idirafter/usr/include/postgresql)

add_executable(client cli/main.cpp)
set_target_properties(client PROPERTIES OUTPUT_NAME pg_outbox INSTALL_RPATH_USE_LINK_PATH ON)
target_link_libraries(client PRIVATE cli)
# Optimising CLI11 would take longer than compiling the rest of the client.
set_source_files_properties(cli/main.cpp PROPERTIES COMPILE_OPTIONS -O0)
file(GLOB page_parts cli/monitor/page.*)
set_source_files_properties(cli/monitor/page.cpp PROPERTIES OBJECT_DEPENDS "${page_parts}")

add_library(pg_outbox MODULE ${server_sources})
set_target_properties(pg_outbox PROPERTIES PREFIX "")
target_link_libraries(pg_outbox PRIVATE portable)
target_include_directories(pg_outbox SYSTEM PRIVATE ${pg_includedir-server})
# PostgreSQL 15 leaves PGDLLEXPORT empty, which would hide the entry points too.
target_compile_options(pg_outbox PRIVATE -Wno-register "-DPGDLLEXPORT=__attribute__((visibility(\"default\")))"
                       -idirafter${pg_includedir} -idirafter${PROJECT_SOURCE_DIR}/scripts/compat)

file(GLOB script_parts CONFIGURE_DEPENDS control/[0-9][0-9]_*.sql)
file(GLOB_RECURSE update_parts CONFIGURE_DEPENDS control/updates/*)
file(GLOB protos CONFIGURE_DEPENDS control/*.proto)
set(script ${PROJECT_BINARY_DIR}/pg_outbox--${PROJECT_VERSION}.sql)
add_custom_command(OUTPUT ${script} DEPENDS ${script_parts} COMMAND ${CMAKE_COMMAND} -E cat ${script_parts} > ${script})
file(STRINGS control/updates/releases earlier_versions)
list(TRANSFORM earlier_versions REPLACE " .*" "")
list(REMOVE_ITEM earlier_versions ${PROJECT_VERSION})
foreach(from ${earlier_versions})
  set(update_script ${PROJECT_BINARY_DIR}/pg_outbox--${from}--${PROJECT_VERSION}.sql)
  add_custom_command(OUTPUT ${update_script} DEPENDS scripts/assemble-update ${script_parts} ${update_parts}
                     COMMAND bash ${PROJECT_SOURCE_DIR}/scripts/assemble-update ${from} ${PROJECT_VERSION} > ${update_script})
  list(APPEND update_scripts ${update_script})
endforeach()
add_custom_target(script ALL DEPENDS ${script} ${update_scripts})
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS control/pg_outbox.control control/updates/releases)

# First, so that a server that is older than its headers gets nothing.
install(CODE "execute_process(COMMAND bash [[${PROJECT_SOURCE_DIR}/scripts/check-server]] [[${PG_CONFIG}]] \"\$ENV{DESTDIR}\"
                              COMMAND_ERROR_IS_FATAL ANY)")
install(TARGETS pg_outbox DESTINATION ${pg_pkglibdir}
        PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)
install(TARGETS pg_outbox_sender client DESTINATION ${pg_bindir})
install(FILES control/pg_outbox.control ${script} ${update_scripts} ${protos} DESTINATION ${pg_sharedir}/extension)

if(PG_OUTBOX_TESTS)
  find_package(GTest CONFIG)
endif()
if(PG_OUTBOX_TESTS AND GTest_FOUND)
  enable_testing()
  file(GLOB unit_sources CONFIGURE_DEPENDS test/unit/*_test.cpp)
  add_executable(unit_tests ${unit_sources})
  target_link_libraries(unit_tests PRIVATE portable sender GTest::gmock GTest::gtest_main)
  add_test(NAME unit COMMAND unit_tests WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
endif()

if(PG_OUTBOX_FUZZ)
  foreach(target common portable sender cli pg_outbox)
    target_precompile_headers(${target} PRIVATE scripts/standard_headers.hpp)
  endforeach()
  file(GLOB fuzz_sources CONFIGURE_DEPENDS test/fuzz/*_fuzz.cpp)
  foreach(source ${fuzz_sources})
    get_filename_component(name ${source} NAME_WE)
    add_executable(${name} ${source})
    target_link_libraries(${name} PRIVATE portable sender cli -fsanitize=fuzzer)
  endforeach()
endif()
