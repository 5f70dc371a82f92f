cmake_minimum_required(VERSION 3.18)
project(classify CXX)

find_package(Torch REQUIRED)

add_executable(classify classify.cpp)
target_compile_features(classify PRIVATE cxx_std_17)
target_link_libraries(classify PRIVATE ${TORCH_LIBRARIES})
# conda-forge's libtorch needs the C++ runtime that lies beside it, which can be newer than the compiler's.
target_link_directories(classify PRIVATE ${TORCH_INSTALL_PREFIX}/lib)
