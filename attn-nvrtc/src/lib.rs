//! NVRTC and the compiled-kernel cache of attnsmith.
