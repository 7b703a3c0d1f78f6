cmake_minimum_required(VERSION 3.21)
project(rankgroups LANGUAGES NONE)

find_package(Python REQUIRED COMPONENTS Interpreter)
# Not cached: each isolated build has its own copy.
find_program(maturin maturin REQUIRED NO_CACHE)
find_program(cargo cargo NO_CACHE)
if(NOT cargo)
  message(FATAL_ERROR "Installing rankgroups from source needs cargo, which is not on PATH. "
                      "Install Rust 1.85 or later (https://rustup.rs), or install a wheel of "
                      "rankgroups, which `make dist` builds on a machine that has cargo.")
endif()
option(RANKGROUPS_PORTABLE "Build for any glibc from 2.28, and for no particular torch" OFF)
if(RANKGROUPS_PORTABLE)
  set(portable --zig --compatibility manylinux_2_28)
endif()
set(stage "${CMAKE_BINARY_DIR}/stage")

# Each Rust module: maturin makes an abi3 wheel, which is unpacked for the one file that we need.
function(rust_module name folder)
  add_custom_target(
    ${name} ALL
    COMMAND "${CMAKE_COMMAND}" -E rm -rf "${stage}/${name}"
    COMMAND "${maturin}" build --release --locked --auditwheel skip ${portable}
            --interpreter "${Python_EXECUTABLE}" --out "${stage}/${name}"
    COMMAND sh -c "cd '${stage}/${name}' && '${CMAKE_COMMAND}' -E tar xf *.whl"
    WORKING_DIRECTORY "${CMAKE_SOURCE_DIR}/rust/${folder}"
    VERBATIM)
  install(FILES "${stage}/${name}/${name}/${name}.abi3.so" DESTINATION rankgroups)
endfunction()
rust_module(_core python)
rust_module(_bench bench)

# A compiled module's name depends on the sources, which no rank should have to read.
file(GLOB_RECURSE sources csrc/*.h csrc/*.cpp python/rankgroups/_build/recipe.py)
foreach(source IN LISTS sources)
  file(SHA256 "${source}" checksum)
  string(APPEND checksums "${checksum}")
endforeach()
string(SHA256 checksum "${checksums}")
file(WRITE "${stage}/checksum" "${checksum}")
install(FILES "${stage}/checksum" DESTINATION rankgroups/csrc)

# The C++ module, if the environment being installed into has a torch. The recipe is the one that
# compiles the shipped sources at first use otherwise. Without the two variables that pip sets to
# isolate a build, the interpreter sees the user's packages again.
if(NOT RANKGROUPS_PORTABLE)
  add_custom_target(
    cxx ALL
    COMMAND "${CMAKE_COMMAND}" -E env --unset=PYTHONPATH --unset=PYTHONNOUSERSITE
            "${Python_EXECUTABLE}" "${CMAKE_SOURCE_DIR}/python/rankgroups/_build/recipe.py"
            "${CMAKE_SOURCE_DIR}/csrc" "${stage}/prebuilt" "${checksum}"
    VERBATIM)
  install(DIRECTORY "${stage}/prebuilt" DESTINATION rankgroups)
endif()
install(DIRECTORY csrc DESTINATION rankgroups)

# What makes RANKGROUPS_INSTALL=1 work in any process.
install(FILES python/rankgroups.pth python/_rankgroups_hook.py DESTINATION .)
