# Builds the native runtime. `pip install` runs this through scikit-build-core.
#
# For the check-* targets, configure against an environment that has Quantir's `dev` extra:
#   cmake -B build -DPython_EXECUTABLE=$PWD/.venv/bin/python && cmake --build build --target check-all
cmake_minimum_required(VERSION 3.26...4.0)
project(quantir LANGUAGES C)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.SABIModule)
find_package(Threads REQUIRED)

# The stable ABI lets one wheel serve Python 3.11 and every later one.
Python_add_library(_native MODULE USE_SABI 3.11 WITH_SOABI
  runtime/call.c runtime/cpu.c runtime/interface.c runtime/memory.c runtime/module.c runtime/pool.c)
set_target_properties(_native PROPERTIES C_STANDARD 11 C_VISIBILITY_PRESET hidden)
target_compile_definitions(_native PRIVATE _GNU_SOURCE=1)
target_compile_options(_native PRIVATE -Wall -Wextra)
target_link_libraries(_native PRIVATE Threads::Threads ${CMAKE_DL_LIBS} m)
install(TARGETS _native LIBRARY DESTINATION quantir/runtime)

function(add_check name)
  add_custom_target(${name}
    COMMAND ${Python_EXECUTABLE} -m ${ARGN}
    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
    USES_TERMINAL)
endfunction()

add_check(check-lit pytest test/test_lit.py)
add_check(check-e2e e2e_tests --config cpu)
add_check(check-all pytest)
