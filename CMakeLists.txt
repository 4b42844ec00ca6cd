cmake_minimum_required(VERSION 3.21)
project(meshfuser LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

# The headers of generated code are embedded as text, so that a kernel's source is self-contained.
file(GLOB_RECURSE kernel_headers CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/csrc/kernels csrc/kernels/*.h)
set(embedded "")
foreach(header ${kernel_headers})
  file(READ csrc/kernels/${header} text)
  string(APPEND embedded "{\"${header}\", R\"header(${text})header\"},\n")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS csrc/kernels/${header})
endforeach()
file(CONFIGURE OUTPUT kernel_headers.inc CONTENT "@embedded@" @ONLY)

file(GLOB sources CONFIGURE_DEPENDS csrc/ir/*.cpp csrc/runtime/*.cpp csrc/bindings/*.cpp)
nanobind_add_module(_core NOMINSIZE ${sources})
target_include_directories(_core PRIVATE csrc ${PROJECT_BINARY_DIR})
target_compile_options(_core PRIVATE -Wall -Wextra -Wno-missing-field-initializers)
# GCC 12 sees overlapping copies in every sum of strings.
target_compile_options(_core PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-restrict>)
nanobind_add_stub(_core_stub MODULE _core OUTPUT _core.pyi PYTHON_PATH $<TARGET_FILE_DIR:_core> DEPENDS _core)
