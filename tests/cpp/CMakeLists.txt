cmake_minimum_required(VERSION 3.18)
project(search CXX)

# CMAKE_PREFIX_PATH is torch.utils.cmake_prefix_path; TORCHPQ_LIBRARY is torchpq.library_path().
find_package(Torch REQUIRED)

add_executable(search search.cpp)
target_compile_features(search PRIVATE cxx_std_20)
# The program calls nothing in the op library by name, so the linker must be told to keep it.
target_link_libraries(search PRIVATE -Wl,--no-as-needed ${TORCH_LIBRARIES} ${TORCHPQ_LIBRARY})
