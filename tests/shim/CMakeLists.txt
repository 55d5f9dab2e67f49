# The CUDA source, compiled as C++ against the headers in this folder. AddressSanitizer finds an
# overrun; only the alignment check finds a misaligned 128-bit access.
set(sanitizers -fsanitize=address,alignment,bounds,shift -fno-sanitize-recover=all)
target_compile_options(common INTERFACE ${sanitizers} -O0 -g1)
target_link_options(common INTERFACE ${sanitizers})

set_source_files_properties(${cuda_sources} PROPERTIES LANGUAGE CXX GENERATED ON)
pybind11_add_module(_cuda NO_EXTRAS ${cuda_sources} ${CMAKE_SOURCE_DIR}/csrc/cuda/module.cpp)
target_include_directories(_cuda BEFORE PRIVATE .)
target_compile_definitions(_cuda PRIVATE MMOPT_BUILT_FOR="the host" MMOPT_TOOLKIT=0)
target_link_libraries(_cuda PRIVATE common)
