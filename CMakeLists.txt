# Builds mmopt._cpu and, given nvcc, mmopt._cuda. Neither links libtorch. setup.py drives this.
cmake_minimum_required(VERSION 3.24)
project(mmopt LANGUAGES CXX)

set(MMOPT_CUDA_GENCODE "" CACHE STRING "nvcc's -gencode value; empty leaves CUDA out")
set(MMOPT_RULES "" CACHE STRING "For a quick build: only these rules, identity among them")
option(MMOPT_CHECKED "For tests: sanitizers, and the CUDA source built to run on the host" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(OpenMP COMPONENTS CXX)
# On macOS torch loads its own copy of the runtime, and a second one aborts the process. So link
# none: a Python module there looks up what it lacks among the libraries that are already loaded.
if(APPLE AND OpenMP_CXX_FOUND)
  set_target_properties(OpenMP::OpenMP_CXX PROPERTIES
    INTERFACE_LINK_LIBRARIES "" INTERFACE_LINK_OPTIONS "")
endif()

set(generated ${CMAKE_BINARY_DIR}/generated)
file(GLOB generator_inputs CONFIGURE_DEPENDS mmopt/rules/*.py mmopt/codegen/*.py)
set(headers layout.h policy.h rule_list.h rules.h)
set(parts rules_0.cu rules_1.cu rules_2.cu rules_3.cu rules_4.cu rules_5.cu rules_6.cu rules_7.cu)
list(TRANSFORM headers PREPEND ${generated}/)
list(TRANSFORM parts PREPEND ${generated}/)
set(cuda_sources ${CMAKE_SOURCE_DIR}/csrc/cuda/common.cu ${parts})
add_custom_command(
  OUTPUT ${headers} ${parts}
  COMMAND Python::Interpreter -B ${CMAKE_SOURCE_DIR}/csrc/generate.py ${generated} ${MMOPT_RULES}
  DEPENDS csrc/generate.py mmopt/plan/layout.py ${generator_inputs})
add_library(common INTERFACE ${headers})
target_include_directories(common INTERFACE csrc ${generated})
# With no contraction, every kernel of a rule rounds alike on every instruction set. Those that may
# use FMA ask for it by name.
target_compile_options(common INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off;-fno-math-errno;-fno-strict-aliasing>"
  "$<$<COMPILE_LANGUAGE:CUDA>:-fmad=false>")

if(MMOPT_CHECKED)
  add_subdirectory(tests/shim)
elseif(MMOPT_CUDA_GENCODE)
  set(CMAKE_CUDA_ARCHITECTURES OFF)
  enable_language(CUDA)
  pybind11_add_module(_cuda NO_EXTRAS ${cuda_sources} csrc/cuda/module.cpp)
  target_link_libraries(_cuda PRIVATE common)
  target_compile_options(_cuda PRIVATE
    "$<$<COMPILE_LANGUAGE:CUDA>:--generate-code=${MMOPT_CUDA_GENCODE};-Xfatbin=-compress-all>")
  set_property(SOURCE csrc/cuda/module.cpp
    PROPERTY COMPILE_DEFINITIONS "MMOPT_BUILT_FOR=\"${MMOPT_CUDA_GENCODE}\""
    "MMOPT_TOOLKIT=\"${CMAKE_CUDA_COMPILER_VERSION}\"")
  set_target_properties(_cuda PROPERTIES CUDA_RUNTIME_LIBRARY Static)
endif()

pybind11_add_module(_cpu NO_EXTRAS csrc/cpu/module.cpp csrc/guard/guard.cpp)
target_link_libraries(_cpu PRIVATE common)

function(add_instruction_set name)
  add_library(${name} OBJECT csrc/cpu/stages.cpp)
  target_compile_definitions(${name} PRIVATE MMOPT_TARGET=${name})
  target_compile_options(${name} PRIVATE ${ARGN})
  target_link_libraries(${name} PUBLIC common $<TARGET_NAME_IF_EXISTS:OpenMP::OpenMP_CXX>)
  target_link_libraries(_cpu PRIVATE ${name})
endfunction()

add_instruction_set(baseline)
# Sanitizers see every access of the baseline build, but not the masked ones of AVX-512.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64" AND NOT MMOPT_CHECKED)
  target_compile_definitions(common INTERFACE $<$<COMPILE_LANGUAGE:CXX>:MMOPT_X86>)
  # Every x86-64 CPU runs or ignores PREFETCHW, but the compiler has to be told.
  set_property(SOURCE csrc/guard/guard.cpp PROPERTY COMPILE_OPTIONS -mprfchw)
  add_instruction_set(avx2 -mavx2)
  add_instruction_set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl)
endif()
